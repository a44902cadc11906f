"""Weights in the activations' own type."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.matmul import gemv
from tgi_trtllm._embedded.kernels.matmul.reference import MAX_GEMV_TOKENS
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Glu, Residual, source_of
from tgi_trtllm._embedded.weights.linear import Linear
from tgi_trtllm._embedded.weights.tensors import Part, Tensors, stack


@dataclass(frozen=True)
class DenseLinear(Linear):
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None = None

    kernel_sizes = (1, 2, MAX_GEMV_TOKENS + 1)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        if _is_gemv(x):
            return gemv(batch.gpu, x, self.weight, self.bias)
        return functional.linear(materialize(batch.gpu, x), self.weight, self.bias)

    def gated(self, x: Activations, glu: Glu, batch: Batch) -> Activations:
        if _is_gemv(x):
            return gemv(batch.gpu, x, self.weight, self.bias, glu=glu)
        return super().gated(x, glu, batch)

    def add_to(self, stream: Residual, x: Activations, batch: Batch) -> None:
        if _is_gemv(x):
            gemv(batch.gpu, x, self.weight, self.bias, add_to=stream.settle())
        else:
            super().add_to(stream, x, batch)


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


def _is_gemv(x: Activations) -> bool:
    return len(source_of(x)) <= MAX_GEMV_TOKENS
