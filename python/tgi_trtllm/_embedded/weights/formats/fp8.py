"""FP8 (E4M3) weights with a scale for each output channel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.matmul import gemv, w8a8_gemm, w8a16_gemm
from tgi_trtllm._embedded.kernels.matmul.reference import ROW_SCALED_FROM, W8A16_TILE_TOKENS
from tgi_trtllm._embedded.kernels.norm_act.reference import quantize_rows
from tgi_trtllm._embedded.kernels.operands import FP8, Activations, Residual, source_of
from tgi_trtllm._embedded.weights.linear import Linear
from tgi_trtllm._embedded.weights.tensors import Part, Tensors, Unreadable, stack
from tgi_trtllm._errors import UserError

_ALIGNMENT = 16
"""cuBLAS needs both sides of an FP8 weight to be multiples of this."""
_UNROUNDED_TOKENS = 32
"""Up to here a matmul is bound by reading its weight, so FP8 activations would gain no speed."""


@dataclass(frozen=True)
class Fp8Linear(Linear):
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None
    scale: Tensor
    """float32 [outputs]"""

    kernel_sizes = (1, 2, W8A16_TILE_TOKENS + 1, _UNROUNDED_TOKENS + 1, ROW_SCALED_FROM)
    unrounded_tokens = _UNROUNDED_TOKENS

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        if self._is_gemv(x, batch):
            return gemv(batch.gpu, x, self.weight, self.bias, self.scale)
        gemm = w8a8_gemm if self.rounds(x, batch) else w8a16_gemm
        return gemm(batch.gpu, x, self.weight, self.bias, self.scale)

    def gated(self, x: Activations, batch: Batch) -> Activations:
        if self._is_gemv(x, batch):
            return gemv(batch.gpu, x, self.weight, self.bias, self.scale, gated=True)
        return super().gated(x, batch)

    def add_to(self, stream: Residual, x: Activations, batch: Batch) -> None:
        if self._is_gemv(x, batch):
            gemv(batch.gpu, x, self.weight, self.bias, self.scale, add_to=stream.settle())
        else:
            super().add_to(stream, x, batch)

    def rounds(self, x: Activations, batch: Batch) -> bool:
        """Whether the activations are rounded to FP8 too."""
        return batch.round_activations or len(source_of(x)) > _UNROUNDED_TOKENS

    def _is_gemv(self, x: Activations, batch: Batch) -> bool:
        return len(source_of(x)) == 1 and not self.rounds(x, batch)


def quantize(weight: Tensor, bias: Tensor | None) -> Linear | None:
    """None for a shape that FP8 kernels do not take."""
    if not _is_aligned(weight):
        return None
    values, scale = quantize_rows(weight)
    return Fp8Linear(values, bias, scale)


@dataclass(frozen=True)
class Fp8Format:
    """Reads any FP8 type, scaled by tensor, channel or block."""

    multiplies: bool
    """Whether the device can use FP8 weights as they are."""
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale, in a checkpoint quantized by blocks."""

    def stores(self, tensors: Tensors, name: str) -> bool:
        saved = tensors.find(name)
        return saved is not None and saved.is_floating_point() and saved.itemsize == 1

    def load(self, tensors: Tensors, parts: Sequence[Part], bias: Tensor | None) -> Linear | None:
        if not self.multiplies or self.block:
            return None
        saved = [tensors.read(part) for part in parts]
        if any(weight.dtype != FP8 for weight in saved):
            return None
        weight = stack([weight.view(torch.uint8) for weight in saved]).view(FP8)
        scale = torch.cat([self._scales(tensors, part)[:, 0] for part in parts])
        return Fp8Linear(weight, bias, scale) if _is_aligned(weight) else None

    def dequantize(self, tensors: Tensors, part: Part) -> Tensor:
        return (tensors.read(part).float() * self._scales(tensors, part)).to(tensors.dtype)

    def _scales(self, tensors: Tensors, part: Part) -> Tensor:
        """One for each of the part's values."""
        name = f"{part.name}_scale"
        scale = tensors.find(name if tensors.has(name) else f"{name}_inv")
        if scale is None or len(part.shape) != 2:
            raise UserError(
                f"The checkpoint's {part.name} is FP8, but has no {name} for a matrix. Check that "
                "every weight file is there."
            )
        rows, columns = part.shape
        if scale.is_floating_point():
            scale = scale.to(tensors.device, torch.float32, copy=True)
            if self.block is not None:
                height, width = self.block
                down, across = -(-rows // height), -(-columns // width)
                if scale.shape in ((down, across), (down, 1, across, 1)):
                    scale = scale.reshape(down, across).repeat_interleave(height, dim=0)
                    return scale.repeat_interleave(width, dim=1)[:rows, :columns][part.slices]
            if scale.numel() == 1 or scale.shape in ((rows,), (rows, 1)):
                return scale.reshape(-1, 1).expand(rows, columns)[part.slices]
        raise Unreadable(
            f"has {scale.dtype} scales of shape {list(scale.shape)} for {part.name}, which are not "
            "for the tensor, each output channel, or each block that config.json declares"
        )


def _is_aligned(weight: Tensor) -> bool:
    return all(side % _ALIGNMENT == 0 for side in weight.shape)
