"""What quantized formats share: each is read into a `BlockScaled`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.matmul.reference import dequantize
from tgi_trtllm._embedded.kernels.matmul.sizes import (
    GEMV_SIZES,
    MIXED_TILE_TOKENS,
    TALL_TILE_TOKENS,
)
from tgi_trtllm._embedded.kernels.operands import FP8, BlockScaled
from tgi_trtllm._embedded.weights.blocks import NARROWEST_BLOCK, cut, join
from tgi_trtllm._embedded.weights.linear import FusedLinear, Linear
from tgi_trtllm._embedded.weights.tensors import Part, Tensors, Unreadable, is_for_activations

_BIASES = ("bias", "e_score_correction_bias")


@dataclass(frozen=True)
class BlockScaledLinear(FusedLinear):
    weight: BlockScaled
    bias: Tensor | None

    kernel_sizes = (*GEMV_SIZES, *(size + 1 for size in (*MIXED_TILE_TOKENS, TALL_TILE_TOKENS)))


@dataclass(frozen=True)
class ScaledFormat(ABC):
    keeps: bool
    """Whether weights stay as small as they were saved. If not, they are widened as they load."""

    suffixes: ClassVar[tuple[str, ...]]
    """Of the tensors that it reads for a module."""

    @abstractmethod
    def stores(self, tensors: Tensors, name: str) -> bool: ...

    @abstractmethod
    def read(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> BlockScaled:
        """The whole weight. Its tensors may still be in their file."""

    def read_share(self, tensors: Tensors, part: Part) -> BlockScaled:
        """A format that repacks its values does it here, so that a rank reads only its own."""
        return cut(self.read(tensors, part.name, part.shape), part.slices)

    def load(self, tensors: Tensors, parts: Sequence[Part], bias: Tensor | None) -> Linear | None:
        weight = self.block_scaled(tensors, parts)
        return None if weight is None else BlockScaledLinear(weight, bias)

    def block_scaled(self, tensors: Tensors, parts: Sequence[Part]) -> BlockScaled | None:
        weight = join([self._share(tensors, part) for part in parts]) if self.keeps else None
        if weight is None or weight.values.dtype not in (FP8, torch.int8, torch.uint8):
            return None
        return weight if weight.block[1] >= NARROWEST_BLOCK else None

    def dequantize(self, tensors: Tensors, part: Part) -> Tensor:
        return dequantize(self._share(tensors, part), tensors.dtype)

    def _share(self, tensors: Tensors, part: Part) -> BlockScaled:
        if (module := part.name.removesuffix(".weight")) != part.name:
            for suffix in tensors.of_module(module):
                if not (suffix in (*self.suffixes, *_BIASES) or is_for_activations(suffix)):
                    raise Unreadable(f"has a tensor of unknown meaning ({module}.{suffix})")
        return self.read_share(tensors, part).map(tensors.to_device)


def scale_name(tensors: Tensors, name: str) -> str:
    """Model Optimizer has a longer one for a stack of experts."""
    return longer if tensors.has(longer := f"{name}_weight_scale") else f"{name}_scale"


def for_each_row(scale: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """float32 [..., outputs, 1], if this is one scale for the weight or for each of its experts."""
    *experts, rows, _ = shape
    if scale.numel() == 1:
        return scale.float().reshape(()).expand(*experts, rows, 1)
    if experts == [len(scale)] == [scale.numel()]:
        return scale.float().reshape(-1, 1, 1).expand(*experts, rows, 1)
    return None
