"""Turns a checkpoint's tensors into operands on the device, merged and quantized."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tgi_trtllm._backends.embedded.kernels.operands import FP8, Linear, Norm
from tgi_trtllm._backends.embedded.kernels.twins import quantize_rows
from tgi_trtllm._backends.embedded.models.checkpoint import random_tensor
from tgi_trtllm._errors import UserError

_FP8_ALIGNMENT = 16
"""FP8 matrix products need both sides of a weight to be multiples of this."""
_CACHE_SCALE_NAMES = ("{0}.{1}_scale", "{0}.{1}_proj.{1}_scale", "{0}.kv_scale")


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
    fp8_block: tuple[int, int] | None = None
    """The rows and columns that share a scale, in a checkpoint quantized by blocks."""

    def has(self, name: str) -> bool:
        return self.tensors is not None and name in self.tensors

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
        for pattern in _CACHE_SCALE_NAMES:
            if (
                self.tensors is not None
                and (name := pattern.format(attention, which)) in self.tensors
            ):
                return float(self.tensors[name].float().max())
        return 1.0

    def _saved(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self.tensors is None:
            return random_tensor(name, shape, self.dtype, self.device)
        # A checkpoint saved from the bare decoder has no prefix.
        stored = name if name in self.tensors else name.removeprefix("model.")
        if stored not in self.tensors:
            tied = ' If it is tied, set "tie_word_embeddings": true.' if "lm_head" in name else ""
            raise UserError(
                f"The checkpoint has no tensor {name}, which config.json calls for. Check that "
                f"every weight file is there and belongs to this config.{tied}"
            )
        tensor = self.tensors[stored]
        if tensor.shape != shape or not tensor.is_floating_point():
            raise UserError(
                f"The checkpoint's {name} is {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"calls for floating point {list(shape)}. Use the weights' own config."
            )
        return tensor.to(self.device)

    def _widened(self, name: str, saved: Tensor) -> Tensor:
        if saved.dtype == FP8:
            saved = saved.float() * self._scale(name, saved)
        return saved.to(self.dtype)

    def _scale(self, name: str, saved: Tensor) -> Tensor:
        """An FP8 weight's scales, with a row for each of its rows."""
        names = [name + suffix for suffix in ("_scale", "_scale_inv") if self.has(name + suffix)]
        if self.tensors is None or not names:
            raise UserError(f"The checkpoint's {name} is FP8, but {name}_scale is missing.")
        scale = self.tensors[names[0]].to(self.device, torch.float32)
        rows, columns = saved.shape
        if self.fp8_block is not None:
            scale = scale.repeat_interleave(self.fp8_block[0], dim=0)[:rows]
            return scale.repeat_interleave(self.fp8_block[1], dim=1)[:, :columns]
        if scale.numel() not in (1, rows):
            raise UserError(
                f"The checkpoint's {names[0]} has shape {list(scale.shape)}. FP8 scales must be "
                "for each tensor, each output channel, or each block that config.json declares."
            )
        return scale.reshape(-1, 1).expand(rows, 1)


def _stack(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def read_fp8_block(config: dict[str, Any]) -> tuple[int, int] | None:
    """Refuses every quantized checkpoint but FP8, and returns its block size if it has one."""
    saved = config.get("quantization_config") or {}
    method = saved.get("quant_method")
    schemes = [group.get("weights") or {} for group in (saved.get("config_groups") or {}).values()]
    if schemes:
        is_fp8 = all((one.get("type"), one.get("num_bits")) == ("float", 8) for one in schemes)
    else:
        is_fp8 = method in ("fp8", "fbgemm_fp8") or str(saved.get("quant_algo")).startswith("FP8")
    if saved and not is_fp8:
        raise UserError(
            f"This checkpoint is quantized with {saved.get('quant_algo') or method}, and the "
            "embedded engine reads only unquantized and FP8 weights. Serve the original "
            "checkpoint (with --quantize fp8 to halve it), or use a TensorRT-LLM backend."
        )
    blocks = [saved.get("weight_block_size"), *(one.get("block_structure") for one in schemes)]
    return next(((block[0], block[1]) for block in blocks if block), None)
