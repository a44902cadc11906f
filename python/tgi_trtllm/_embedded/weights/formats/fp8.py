"""Reads FP8 checkpoints, and multiplies by weights that have a scale for each output channel."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.matmul import gemv, w8a8_gemm, w8a16_gemm
from tgi_trtllm._embedded.kernels.matmul.reference import (
    ROW_SCALED_FROM,
    W8A16_TILE_TOKENS,
    dequantize,
)
from tgi_trtllm._embedded.kernels.norm_act.reference import quantize_rows
from tgi_trtllm._embedded.kernels.operands import (
    FP8,
    Activations,
    BlockScaled,
    Glu,
    Residual,
    source_of,
)
from tgi_trtllm._embedded.weights.formats.block_fp8 import BlockFp8Linear
from tgi_trtllm._embedded.weights.linear import Linear, Quantizer
from tgi_trtllm._embedded.weights.tensors import ALL, Part, Tensors, Unreadable
from tgi_trtllm._errors import UserError

_ALIGNMENT = 16
"""cuBLAS needs both sides of an FP8 weight to be multiples of this."""
_UNROUNDED_TOKENS = 32
"""Up to here a matmul is bound by reading its weight, so FP8 activations would gain no speed."""
_RANDOM_SCALE = 2**-12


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

    def gated(self, x: Activations, glu: Glu, batch: Batch) -> Activations:
        if self._is_gemv(x, batch):
            return gemv(batch.gpu, x, self.weight, self.bias, self.scale, glu=glu)
        return super().gated(x, glu, batch)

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


def _quantize_linear(weight: Tensor, bias: Tensor | None) -> Linear | None:
    """None for a shape that FP8 kernels do not take."""
    if not _is_aligned(weight):
        return None
    values, scale = quantize_rows(weight)
    return Fp8Linear(values, bias, scale)


def _quantize_experts(weight: Tensor) -> BlockScaled:
    # One at a time, since a layer of them in float32 may not fit.
    values, scales = zip(*map(quantize_rows, weight), strict=True)
    stacked = torch.stack([one.view(torch.uint8) for one in values]).view(FP8)
    return BlockScaled(stacked, torch.stack(scales)[..., None], (1, _whole_row(weight.shape[-1])))


QUANTIZER = Quantizer(_quantize_linear, _quantize_experts)


@dataclass(frozen=True)
class Fp8Format:
    """Reads any FP8 type, scaled by tensor, channel or block."""

    multiplies: bool
    """Whether the device can use FP8 weights as they are."""
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale, in a checkpoint quantized by blocks."""
    declared: bool = False
    """Whether the config says that its weights are FP8. Then random ones are too."""

    def stores(self, tensors: Tensors, name: str) -> bool:
        if tensors.saved is None:
            return self.declared and self.multiplies
        saved = tensors.find(name)
        return saved is not None and saved.is_floating_point() and saved.itemsize == 1

    def load(self, tensors: Tensors, parts: Sequence[Part], bias: Tensor | None) -> Linear | None:
        if (weight := self.block_scaled(tensors, parts)) is None:
            return None
        if self.block:
            return BlockFp8Linear(weight, bias)
        scale = weight.scales[:, 0].repeat_interleave(weight.block[0])
        return Fp8Linear(weight.values, bias, scale) if _is_aligned(weight.values) else None

    def block_scaled(self, tensors: Tensors, parts: Sequence[Part]) -> BlockScaled | None:
        if not self.multiplies:
            return None
        pieces = [self._read(tensors, part) for part in parts]
        first, (_, width) = pieces[0], pieces[0].block
        if any(one.values.dtype != FP8 or one.block[1] != width for one in pieces):
            return None
        if width < _ALIGNMENT or width.bit_count() > 1:
            return None
        if len(pieces) == 1:
            return first
        height = gcd(*(one.block[0] for one in pieces))
        values = torch.cat([one.values.view(torch.uint8) for one in pieces], dim=-2).view(FP8)
        scales = [one.scales.repeat_interleave(one.block[0] // height, dim=-2) for one in pieces]
        return BlockScaled(values, torch.cat(scales, dim=-2), (height, width))

    def dequantize(self, tensors: Tensors, part: Part) -> Tensor:
        return dequantize(self._read(tensors, part), tensors.dtype)

    def _read(self, tensors: Tensors, part: Part) -> BlockScaled:
        """Its blocks shrink where the part's edges cut through them."""
        scales, (height, width) = self._scales(tensors, part)
        *_, row_slice, column_slice = (*part.slices, ALL, ALL, ALL)[: len(part.shape)]
        rows, columns = range(part.shape[-2])[row_slice], range(part.shape[-1])[column_slice]
        own_height = gcd(height, rows.start, len(rows))
        own_width = gcd(width, columns.start) if scales.shape[-1] > 1 else width
        down = torch.arange(rows.start, rows.stop, own_height) // height
        across = torch.arange(columns.start, columns.stop, own_width) // width
        scales = scales[..., down[:, None], across]
        values = tensors.read(part)
        if tensors.saved is None:
            values = values.div_(_RANDOM_SCALE).to(FP8)
        return BlockScaled(values, scales.to(tensors.device).contiguous(), (own_height, own_width))

    def _scales(self, tensors: Tensors, part: Part) -> tuple[Tensor, tuple[int, int]]:
        """Those of the whole weight in float32, and the block that each is for."""
        name = f"{part.name}_scale"
        scale = tensors.find(name if tensors.has(name) else f"{name}_inv")
        if (scale is None and tensors.saved is not None) or len(part.shape) < 2:
            raise UserError(
                f"The checkpoint's {part.name} is FP8, but has no {name} for a matrix. Check that "
                "every weight file is there."
            )
        *experts, rows, columns = part.shape
        row = 1, _whole_row(columns)
        height, width = block = self.block or row
        blocks = *experts, -(-rows // height), -(-columns // width)
        if scale is None:
            return torch.full(blocks, _RANDOM_SCALE), block
        if scale.is_floating_point():
            if self.block and scale.shape in (blocks, (blocks[-2], 1, blocks[-1], 1)):
                return scale.float().reshape(blocks), block
            if scale.numel() == 1:
                return scale.float().reshape(()).expand(*experts, rows, 1), row
            if scale.shape in ((*experts, rows), (*experts, rows, 1)):
                return scale.float().reshape(*experts, rows, 1), row
        raise Unreadable(
            f"has {scale.dtype} scales of shape {list(scale.shape)} for {part.name}, which are not "
            "for the tensor, each output channel, or each block that config.json declares"
        )


def _whole_row(columns: int) -> int:
    """The width of a block that spans it."""
    return max(1 << (columns - 1).bit_length(), _ALIGNMENT)


def _is_aligned(weight: Tensor) -> bool:
    return all(side % _ALIGNMENT == 0 for side in weight.shape)
