"""What a block's two halves have in common, and what they share while they load."""

from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from tgi_trtllm._embedded.cache.specs import Recurrent
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.matmul.sizes import MAX_GEMV_TOKENS
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Norm, Residual, source_of
from tgi_trtllm._embedded.layers.rope import Rope
from tgi_trtllm._embedded.parallel import RankLimit
from tgi_trtllm._embedded.weights.loader import WeightLoader


class Sublayer(Protocol):
    """A mixer, such as attention, or a feed-forward network."""

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        """Adds its result for `x` to the residual stream."""


def for_several_readers(x: Activations, batch: Batch) -> Activations:
    """GEMVs each fuse the norm. Larger matmuls share one."""
    return x if len(source_of(x)) <= MAX_GEMV_TOKENS else materialize(batch.gpu, x)


@dataclass
class LoadContext:
    weights: WeightLoader
    hidden_size: int
    norm_eps: float
    max_positions: int
    zero_centred_norms: bool = False
    attention: list[AttentionParams] = field(default_factory=list)
    """Every layer that has a KV cache, in the cache's order."""
    recurrent: list[Recurrent] = field(default_factory=list)
    sublayer_sizes: set[int] = field(default_factory=set)
    """A sublayer with kernels of its own adds the batch sizes from which another takes over."""
    _rope_tables: dict[Rope, Tensor] = field(default_factory=dict)

    @property
    def kernel_sizes(self) -> set[int]:
        return self.sublayer_sizes.union(*(one.kernel_sizes for one in self.weights.linear_types))

    def norm(self, name: str, size: int | None = None) -> Norm:
        size, zero_centred = size or self.hidden_size, self.zero_centred_norms
        return self.weights.norm(name, size, self.norm_eps, zero_centred=zero_centred)

    def rope_table(self, rope: Rope) -> Tensor:
        if rope not in self._rope_tables:
            self._rope_tables[rope] = rope.table(self.max_positions, self.weights.tensors.device)
        return self._rope_tables[rope]


class SublayerSpec(Protocol):
    """A sublayer's shape and settings, without its weights."""

    @property
    def rank_limit(self) -> RankLimit: ...

    def load(self, context: LoadContext, block: str) -> Sublayer:
        """`block` is the prefix of its tensors' names, such as `model.layers.0`."""
