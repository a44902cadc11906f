"""What a weight format provides: a reader for its tensors, and a layer that multiplies by them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.matmul import gemm, gemv
from tgi_trtllm._embedded.kernels.matmul.sizes import MAX_GEMV_TOKENS
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import (
    Activations,
    BlockScaled,
    Gated,
    Glu,
    Residual,
    Weight,
    source_of,
)
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.weights.tensors import Part, Tensors


class Linear(ABC):
    """A format may override `gated` and `add_to` to fuse them into its matmul."""

    kernel_sizes: ClassVar[tuple[int, ...]] = (1,)
    """The batch sizes, in tokens, from which another kernel takes over. Start-up runs each."""
    unrounded_tokens: ClassVar[int | None] = None
    """Set by a format that rounds the activations of larger batches than this."""

    @abstractmethod
    def __call__(self, x: Activations, batch: Batch) -> Tensor: ...

    def gated(self, x: Activations, glu: Glu, batch: Batch) -> Activations:
        """A GLU of the result's two halves."""
        return Gated(self(x, batch), glu)

    def add_to(self, stream: Residual, x: Activations, batch: Batch) -> None:
        stream.add(self(x, batch))

    @property
    def unreduced(self) -> "Linear":
        """Gives this rank's part of the result, for a caller that has more to sum with it."""
        return self


class FusedLinear(Linear):
    """Its matmul may also do the GLU or the residual addition that follows."""

    weight: Weight
    bias: Tensor | None

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return materialize(batch.gpu, self.multiply(x, batch))

    def gated(self, x: Activations, glu: Glu, batch: Batch) -> Activations:
        return self.multiply(x, batch, glu=glu)

    def add_to(self, stream: Residual, x: Activations, batch: Batch) -> None:
        self.multiply(x, batch, add_to=stream)

    def multiply(
        self, x: Activations, batch: Batch, glu: Glu | None = None, add_to: Residual | None = None
    ) -> Activations:
        if len(source_of(x)) > MAX_GEMV_TOKENS:
            return gemm(batch.gpu, x, self.weight, self.bias, glu, add_to)
        return gemv(batch.gpu, x, self.weight, self.bias, glu, add_to.settle() if add_to else None)


class Quantizer(NamedTuple):
    linear: Callable[[Tensor, Tensor | None], Linear | None]
    """Takes a dense weight and its bias. None leaves them dense."""
    experts: Callable[[Tensor], BlockScaled]
    rounds_activations: bool = False
    """If not, a checkpoint's own FP8 weights do not round them either."""


class LinearFormat(Protocol):
    def stores(self, tensors: Tensors, name: str) -> bool:
        """Whether the weight of this name is saved in this format."""

    def load(self, tensors: Tensors, parts: Sequence[Part], bias: Tensor | None) -> Linear | None:
        """The parts joined by rows, as they were saved. None if no kernel here takes them so."""

    def block_scaled(self, tensors: Tensors, parts: Sequence[Part]) -> BlockScaled | None:
        """The same, for experts. A part may be a stack of them."""

    def dequantize(self, tensors: Tensors, part: Part) -> Tensor:
        """In the activations' type."""


@dataclass(frozen=True)
class JoinedLinear(Linear):
    """Modules that read one input but differ in format, so that each needs a matmul of its own."""

    parts: tuple[Linear, ...]

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return torch.cat([part(x, batch) for part in self.parts], dim=1)


@dataclass(frozen=True)
class RowParallelLinear(Linear):
    """Each rank multiplies its own input channels, and the results are summed."""

    shard: Linear
    parallel: Parallel

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.parallel.all_reduce(self.shard(x, batch))

    @property
    def unreduced(self) -> Linear:
        return self.shard
