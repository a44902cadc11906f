"""Tensor parallelism: which share of a weight a rank holds, and how the ranks' results are joined.

Shares need not be equal. The smaller ones go to the first ranks, as rank 0 has other work too.
"""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

_LEAST_CHANNELS = 16
"""Of an MLP, on one rank. No kernel takes a narrower block of scales."""
_CHANNEL_UNITS = (128, 64, 32)
"""Cutting at a larger one leaves more of a quantized weight's blocks whole."""


class RankLimit(NamedTuple):
    """The most ranks that can share a layer."""

    ranks: int
    reason: str

    @staticmethod
    def of_heads(count: int) -> "RankLimit":
        return RankLimit(count, f"{count} head{'s' * (count > 1)}")

    @staticmethod
    def of_channels(count: int) -> "RankLimit":
        return RankLimit(max(count // _LEAST_CHANNELS, 1), f"{count} intermediate channels")


@dataclass(eq=False)
class Parallel:
    """One rank. Every rank must call the same collectives in the same order."""

    rank: int = 0
    size: int = 1
    group: Any = None
    """Of `torch.distributed`. Without one nothing is exchanged, so a share gives wrong results."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    is_aborted: bool = False

    @property
    def is_split(self) -> bool:
        return self.size > 1 or self.group is not None

    def heads(self, heads: int, kv_heads: int) -> tuple[slice, slice]:
        """Its query heads, and the KV heads that they read. With more ranks than KV heads, several
        ranks hold the same one and share its queries."""
        each = heads // kv_heads
        if self.size <= kv_heads:
            keys = _part(kv_heads, self.rank, self.size)
            return scaled(keys, each), keys
        key = self.rank * kv_heads // self.size
        peers = [rank for rank in range(self.size) if rank * kv_heads // self.size == key]
        queries = _part(each, peers.index(self.rank), len(peers))
        return shifted(queries, key * each), slice(key, key + 1)

    def channels(self, count: int) -> slice:
        """Its intermediate channels of an MLP or an expert."""

        def share(unit: int, rank: int) -> range:
            units = _part(count // unit, rank, self.size)
            return range(units.start * unit, units.stop * unit if rank + 1 < self.size else count)

        units = _CHANNEL_UNITS if count >= self.size * max(_CHANNEL_UNITS) else (_LEAST_CHANNELS,)
        # The last share is the largest, and every rank waits for it.
        own = share(min(units, key=lambda unit: len(share(unit, self.size - 1))), self.rank)
        return slice(own.start, own.stop)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        if self.group is not None:
            distributed.all_reduce(partial, group=self._live_group())
        return partial

    def all_gather(self, own: Tensor) -> tuple[Tensor, ...]:
        """Every rank's, which must have one shape."""
        if self.group is None:
            return (own,) * self.size
        gathered = own.new_empty(self.size * len(own), *own.shape[1:])
        # PyTorch has renamed it.
        gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)
        gather(gathered, own.contiguous(), group=self._live_group())
        return gathered.chunk(self.size)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites it with rank 0's."""
        if self.group is not None:
            distributed.broadcast(tensor, group=self._live_group(), group_src=0)
        return tensor

    def least(self, value: int) -> int:
        return min(self._gathered([value]))

    def most(self, value: int) -> int:
        return max(self._gathered([value]))

    def union(self, sizes: Set[int]) -> set[int]:
        """Of positive numbers."""
        return set(self._gathered([*sizes, *[0] * (self.most(len(sizes)) - len(sizes))])) - {0}

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For work whose results are dropped, and whose order differs between ranks."""
        group, self.group = self.group, None
        try:
            yield
        finally:
            self.group = group

    def _live_group(self) -> Any:
        if self.is_aborted:
            raise RuntimeError("the other ranks have ended")
        return self.group

    def _gathered(self, values: list[int]) -> list[int]:
        if self.group is None or not values:
            return values
        return torch.cat(self.all_gather(torch.tensor(values, device=self.device))).tolist()


ONE_RANK = Parallel()


def scaled(share: slice, factor: int) -> slice:
    return slice(share.start * factor, share.stop * factor)


def shifted(share: slice, offset: int) -> slice:
    return slice(share.start + offset, share.stop + offset)


def _part(count: int, index: int, parts: int) -> slice:
    """The last `count % parts` have one more."""
    each, smaller = count // parts, parts - count % parts
    start = index * each + max(index - smaller, 0)
    return slice(start, start + each + (index >= smaller))
