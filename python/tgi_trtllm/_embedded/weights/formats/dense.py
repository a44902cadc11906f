"""Weights in the activations' own type."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tgi_trtllm._embedded.kernels.matmul.sizes import GEMV_SIZES, MIXED_TILE_TOKENS
from tgi_trtllm._embedded.weights.linear import FusedLinear, Linear
from tgi_trtllm._embedded.weights.tensors import Part, Tensors, stack


@dataclass(frozen=True)
class DenseLinear(FusedLinear):
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None = None

    kernel_sizes = (*GEMV_SIZES, MIXED_TILE_TOKENS[-1] + 1)


class DenseFormat:
    def stores(self, tensors: Tensors, name: str) -> bool:
        """It comes last, so it also reports what is missing or unreadable."""
        return True

    def load(self, tensors: Tensors, parts: Sequence[Part], bias: Tensor | None) -> Linear:
        return DenseLinear(stack([self.dequantize(tensors, part) for part in parts]), bias)

    def block_scaled(self, tensors: Tensors, parts: Sequence[Part]) -> None:
        return None

    def dequantize(self, tensors: Tensors, part: Part) -> Tensor:
        return tensors.read(part).to(tensors.dtype)
