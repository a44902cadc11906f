"""The embedding and the head, which ranks share by tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.embedding import look_up
from tgi_trtllm._embedded.kernels.operands import Activations, Weight
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.weights.linear import Linear

_ALIGNMENT = 16


@dataclass(frozen=True)
class Vocabulary:
    """An all-gather needs equal shares, so the last one reaches back into its neighbour's."""

    size: int
    parallel: Parallel

    @property
    def share(self) -> slice:
        start = self._start(self.parallel.rank)
        return slice(start, start + self._each)

    def embed(self, read: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        """`read` gives rows of `share`."""
        if not self.parallel.is_split:
            return read(tokens)
        embedded = read((tokens - self.share.start).clamp_(0, self._each - 1))
        embedded.masked_fill_((tokens // self._each != self.parallel.rank)[:, None], 0)
        return self.parallel.all_reduce(embedded)

    def head(self, shard: Linear) -> Linear:
        """`shard` gives the logits of `share`."""
        return _GatheredHead(shard, self) if self.parallel.is_split else shard

    def gather(self, logits: Tensor) -> Tensor:
        parts = enumerate(self.parallel.all_gather(logits))
        return torch.cat(
            [one[:, rank * self._each - self._start(rank) :] for rank, one in parts], 1
        )

    @property
    def _each(self) -> int:
        return min(-(-self.size // (self.parallel.size * _ALIGNMENT)) * _ALIGNMENT, self.size)

    def _start(self, rank: int) -> int:
        return min(rank * self._each, self.size - self._each)


@dataclass(frozen=True)
class Embedding:
    table: Weight
    """This rank's rows."""
    vocabulary: Vocabulary
    dtype: torch.dtype

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.vocabulary.embed(
            lambda rows: look_up(batch.gpu, self.table, rows, self.dtype), tokens
        )


@dataclass(frozen=True)
class _GatheredHead(Linear):
    shard: Linear
    vocabulary: Vocabulary

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        return self.vocabulary.gather(self.shard(x, batch))
