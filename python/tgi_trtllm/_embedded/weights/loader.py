"""Turns a checkpoint's tensors into operands on the device, merged and quantized."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import FP8, Linear, Norm
from tgi_trtllm._embedded.kernels.reference import quantize_rows
from tgi_trtllm._embedded.weights.checkpoint import random_tensor
from tgi_trtllm._embedded.weights.detect import unreadable
from tgi_trtllm._errors import UserError

_FP8_ALIGNMENT = 16
"""FP8 matrix products need both sides of a weight to be multiples of this."""
_CACHE_SCALE_NAMES = (
    "{0}.{1}_scale",
    "{0}.{1}_proj.{1}_scale",
    "{0}.{1}_proj.output_scale",
    "{0}.kv_scale",
)


@dataclass(frozen=True)
class Weights:
    tensors: Mapping[str, Tensor] | None
    """None makes random ones."""
    device: torch.device
    dtype: torch.dtype
    quantize: bool = False
    """Round every layer's weights to FP8."""
    keep_fp8: bool = False
    """Leave weights that are saved in FP8 as they are, rather than widen them."""
    fp8_cache: bool = False
    fp8_block: tuple[int, int] | None = None
    """The rows and columns that share a scale, in a checkpoint quantized by blocks."""

    def has(self, name: str) -> bool:
        return self.tensors is not None and self._stored(name) in self.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._widened(name, self._saved(name, shape))

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", width), eps)

    def linear(self, outputs: Mapping[str, int], inputs: int, *, bias: bool = False) -> Linear:
        """One matrix made of the named ones, stacked."""
        saved = {
            f"{name}.weight": self._saved(f"{name}.weight", (rows, inputs))
            for name, rows in outputs.items()
        }
        biases = None
        if bias:
            biases = _stack([self.tensor(f"{name}.bias", rows) for name, rows in outputs.items()])
        aligned = inputs % _FP8_ALIGNMENT == sum(outputs.values()) % _FP8_ALIGNMENT == 0
        by_rows = all(part.dtype == FP8 for part in saved.values()) and self.fp8_block is None
        if aligned and self.keep_fp8 and by_rows:
            scale = torch.cat([self._scale(name, part)[:, 0] for name, part in saved.items()])
            weight = _stack([part.view(torch.uint8) for part in saved.values()]).view(FP8)
            return Linear(weight, biases, scale)
        weight = _stack([self._widened(name, part) for name, part in saved.items()])
        if aligned and self.quantize:
            values, scale = quantize_rows(weight)
            return Linear(values, biases, scale)
        return Linear(weight, biases)

    def cache_scale(self, attention: str, which: str) -> float:
        """The scale that the checkpoint calibrated for an FP8 cache of "k" or "v", or 1."""
        if not self.fp8_cache:
            return 1.0
        for pattern in _CACHE_SCALE_NAMES:
            if (saved := self._find(name := pattern.format(attention, which))) is not None:
                scale = float(saved.float().max())
                if not 0 < scale < inf:
                    raise UserError(
                        f"The checkpoint's {name} is {scale}, so it was never calibrated. Quantize "
                        "the model again, or leave out --kv-cache-dtype."
                    )
                return scale
        return 1.0

    def _stored(self, name: str) -> str:
        """A checkpoint saved from the bare decoder has no prefix."""
        return name if name in (self.tensors or ()) else name.removeprefix("model.")

    def _find(self, name: str) -> Tensor | None:
        return self.tensors[self._stored(name)] if self.tensors and self.has(name) else None

    def _saved(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self.tensors is None:
            return random_tensor(name, shape, self.dtype, self.device)
        if (tensor := self._find(name)) is None:
            tied = ' If it is tied, set "tie_word_embeddings": true.' if "lm_head" in name else ""
            raise UserError(
                f"The checkpoint has no tensor {name}, which config.json calls for. Check that "
                f"every weight file is there and belongs to this config.{tied}"
            )
        if self.has(smoothing := name.removesuffix("weight") + "pre_quant_scale"):
            raise unreadable(f"smooths its activations as it runs ({smoothing})")
        if tensor.shape != shape or not tensor.is_floating_point():
            raise UserError(
                f"The checkpoint's {name} is {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"calls for floating point {list(shape)}. Use the weights' own config."
            )
        return tensor.to(self.device)

    def _widened(self, name: str, saved: Tensor) -> Tensor:
        # Every kind of FP8, not only the one that can be multiplied.
        if saved.dtype.itemsize == 1:
            saved = saved.float() * self._scale(name, saved)
        return saved.to(self.dtype)

    def _scale(self, name: str, saved: Tensor) -> Tensor:
        """An FP8 weight's scales, with a row for each of its rows."""
        scale = self._find(f"{name}_scale" if self.has(f"{name}_scale") else f"{name}_scale_inv")
        if scale is None or saved.dim() != 2:
            raise UserError(
                f"The checkpoint's {name} is FP8, but has no {name}_scale for a matrix. Check that "
                "every weight file is there."
            )
        rows, columns = saved.shape
        if scale.is_floating_point():
            scale = scale.to(self.device, torch.float32)
            if self.fp8_block is not None:
                height, width = self.fp8_block
                down, across = -(-rows // height), -(-columns // width)
                if scale.shape in ((down, across), (down, 1, across, 1)):
                    scale = scale.reshape(down, across).repeat_interleave(height, dim=0)
                    return scale.repeat_interleave(width, dim=1)[:rows, :columns]
            if scale.numel() == 1 or scale.shape in ((rows,), (rows, 1)):
                return scale.reshape(-1, 1).expand(rows, 1)
        raise unreadable(
            f"has {scale.dtype} scales of shape {list(scale.shape)} for {name}, which are not for "
            "the tensor, each output channel, or each block that config.json declares"
        )


def _stack(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
