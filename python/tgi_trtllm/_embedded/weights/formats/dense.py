"""Weights in the activations' own type."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.matmul import gemv
from tgi_trtllm._embedded.kernels.matmul.sizes import GEMV_SIZES
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Activations
from tgi_trtllm._embedded.weights.linear import GemvLinear, Linear
from tgi_trtllm._embedded.weights.tensors import Part, Tensors, stack


@dataclass(frozen=True)
class DenseLinear(GemvLinear):
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None = None

    kernel_sizes = GEMV_SIZES

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        if self.is_gemv(x):
            return gemv(batch.gpu, x, self.weight, self.bias)
        return functional.linear(materialize(batch.gpu, x), self.weight, self.bias)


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
