"""Gives each sequence its pages in every cache group. The scheduler sees nothing else of them."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from math import inf
from struct import pack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tgi_trtllm._embedded.cache.groups import CacheGroup
from tgi_trtllm._embedded.cache.pages import PagePool
from tgi_trtllm._embedded.cache.snapshots import StatePool, snapshot_positions
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE, pages_for


@dataclass(slots=True)
class BlockTable:
    """A sequence's pages in one group."""

    first: int
    """The index of `pages[0]` in the sequence. Earlier pages lie behind a window."""
    pages: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


@dataclass(slots=True)
class Allocation:
    """What one sequence has in the cache."""

    tokens: "array[int]"
    """The sequence's own array, which grows."""
    reuses: bool
    """Whether it takes pages from the prefix cache, and leaves its own there."""
    namespace: int = 0
    adapter: int = 0
    """Pages are shared only within one namespace and one adapter."""
    slot: int = 0
    tables: list[BlockTable] = field(default_factory=list)
    length: int = 0
    """Every group has pages up to this many tokens."""
    shared: int = 0
    """Its prefix-cache hit, in pages."""
    owned: int = 0
    """The pages that it holds besides, which its end would free for certain."""
    cached: int = 0
    """How many of its pages have been offered to the prefix cache."""
    keys: list[bytes] = field(default_factory=list)
    state: int = 0
    """Its entry among the recurrent states."""
    snapshots: list[int] = field(default_factory=list)
    """The positions at which its state is to be offered to later sequences."""


class Hit(NamedTuple):
    """A prefix in the cache, and what admitting its sequence would take."""

    tokens: int
    tables: list[BlockTable]
    owned_pages: int
    """The pages that the sequence needs besides, once its prompt is computed."""
    free_pages: int
    """What would be left."""
    paged_tokens: int
    """How long the prefix would be if recurrent layers did not need a snapshot."""


class CacheManager:
    def __init__(
        self, groups: Sequence[CacheGroup], pages: int, key_lookahead: int = 0, states: int = 0
    ) -> None:
        """`key_lookahead` is how many tokens after its own a cache entry depends on."""
        self.pool = PagePool(pages)
        self.states = StatePool(states) if states else None
        self._groups = groups
        self._has_windows = any(group.full_length < inf for group in groups)
        self._lookahead = key_lookahead
        self._new_pages: list[tuple[int, int, int, int]] = []

    def tokens_in(self, pages: int) -> int:
        """Counting a token once, though it takes a place in every group."""
        return -(-pages * PAGE_SIZE // len(self._groups))

    def take_new_pages(self) -> list[tuple[int, int, int, int]]:
        """The changes to the block tables since the last call: group, slot, index and page."""
        new_pages, self._new_pages = self._new_pages, []
        return new_pages

    def lookup(self, allocation: Allocation, reusable_tokens: int) -> Hit:
        """The longest prefix that every group can resume from."""

        def is_cached(group: int, index: int) -> bool:
            return (group, self._key(allocation, index)) in self.pool.cached

        def longest(hit: int, states: StatePool | None) -> int:
            agreed = None
            while hit != agreed:
                agreed = hit
                for number, group in enumerate(self._groups):
                    hit = group.longest_hit(partial(is_cached, number), hit)
                while states and hit and not states.has(self._key(allocation, hit - 1)):
                    hit -= 1
            return hit

        paged = longest(reusable_tokens // PAGE_SIZE if allocation.reuses else 0, None)
        hit = longest(paged, self.states) if self.states else paged

        length, tables, owned, unheld = len(allocation.tokens), [], 0, 0
        for number, group in enumerate(self._groups):
            first = group.first_needed(hit * PAGE_SIZE)
            pages = [self.pool.cached[number, key] for key in allocation.keys[first:hit]]
            tables.append(BlockTable(first, pages))
            owned += min(group.pages_held(length), pages_for(length) - hit)
            unheld += self.pool.unheld(pages)
        return Hit(
            hit * PAGE_SIZE, tables, owned, self.pool.free - owned - unheld, paged * PAGE_SIZE
        )

    def share_page(self, one: Allocation, other: Allocation, position: int) -> bool:
        """Whether the page of this position is the same in both, so one can reuse the other's."""
        index = position // PAGE_SIZE
        end = (index + 1) * PAGE_SIZE + self._lookahead
        if not (one.reuses and other.reuses) or end >= min(len(one.tokens), len(other.tokens)):
            return False
        return self._key(one, index) == self._key(other, index)

    def admit(self, allocation: Allocation, slot: int, hit: Hit) -> None:
        allocation.slot, allocation.tables = slot, hit.tables
        allocation.shared = allocation.cached = hit.tokens // PAGE_SIZE
        for number, table in enumerate(hit.tables):
            self.pool.share(table.pages)
            indexed = enumerate(table.pages, table.first)
            self._new_pages += [(number, slot, index, page) for index, page in indexed]
        for number, group in enumerate(self._groups):
            self._extend(allocation, number, group.reserved(len(allocation.tokens)))
        allocation.length = min(table.end for table in hit.tables) * PAGE_SIZE
        if self.states:
            snapshot = self._key(allocation, allocation.shared - 1) if hit.tokens else None
            allocation.state = self.states.allocate(snapshot)
            if allocation.reuses:
                length = len(allocation.tokens)
                allocation.snapshots = snapshot_positions(hit.tokens, hit.paged_tokens, length)

    def _pages_missing(self, allocation: Allocation, length: int) -> int:
        end = pages_for(length)
        missing = 0
        for table in allocation.tables:
            if (more := end - table.first - len(table.pages)) > 0:
                missing += more
        return missing

    def affordable(self, allocation: Allocation, length: int) -> int:
        """As much of `length` as the free pages allow."""
        if length <= allocation.length:
            return length
        missing = partial(self._pages_missing, allocation)
        return bisect_right(range(length + 1), self.pool.free, key=missing) - 1

    def try_extend(self, allocation: Allocation, length: int) -> bool:
        """Takes nothing if too few pages are free."""
        if length <= allocation.length:
            return True
        if self._pages_missing(allocation, length) > self.pool.free:
            return False
        for number in range(len(self._groups)):
            self._extend(allocation, number, length)
        allocation.length = pages_for(length) * PAGE_SIZE
        return True

    def cache_pages(self, allocation: Allocation, computed: int) -> None:
        """Offers the full pages among the first `computed` tokens to later sequences."""
        if not allocation.reuses:
            return
        end = min(computed, len(allocation.tokens) - self._lookahead) // PAGE_SIZE
        for index in range(allocation.cached, end):
            key = self._key(allocation, index)
            for number, table in enumerate(allocation.tables):
                self.pool.cache(table.pages[index - table.first], (number, key))
        allocation.cached = max(allocation.cached, end)

    def snapshot(self, allocation: Allocation, computed: int) -> None:
        """After a chunk, offers the recurrent state to later sequences if that was planned."""
        if self.states and allocation.snapshots[:1] == [computed]:
            del allocation.snapshots[0]
            self.states.snapshot(allocation.state, self._key(allocation, computed // PAGE_SIZE - 1))

    def trim(self, allocation: Allocation, computed: int) -> None:
        """Frees the pages that no query from position `computed` on reads."""
        self.cache_pages(allocation, computed)
        if not self._has_windows:
            return
        for group, table in zip(self._groups, allocation.tables, strict=True):
            if (behind := group.first_needed(computed) - table.first) > 0:
                self.pool.release(table.pages[:behind])
                del table.pages[:behind]
                allocation.owned -= min(behind, max(table.first + behind - allocation.shared, 0))
                table.first += behind

    def release(self, allocation: Allocation) -> None:
        for table in allocation.tables:
            self.pool.release(table.pages)
        if self.states:
            self.states.release(allocation.state)
        allocation.tables, allocation.length, allocation.owned = [], 0, 0

    def growing_groups(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        """How many groups take more pages as a sequence of each length goes on."""
        growing = np.zeros_like(lengths)
        for group in self._groups:
            growing += lengths < group.full_length
        return growing

    def _extend(self, allocation: Allocation, number: int, length: int) -> None:
        table = allocation.tables[number]
        for index in range(table.end, pages_for(length)):
            table.pages.append(page := self.pool.allocate())
            allocation.owned += 1
            self._new_pages.append((number, allocation.slot, index, page))

    def _key(self, allocation: Allocation, index: int) -> bytes:
        """A digest of the namespace, the adapter and every token that shaped the page."""
        keys = allocation.keys
        while len(keys) <= index:
            start = len(keys) * PAGE_SIZE
            content = allocation.tokens[start : start + PAGE_SIZE + self._lookahead].tobytes()
            parent = keys[-1] if keys else pack("<QQ", allocation.namespace, allocation.adapter)
            keys.append(blake2b(parent + content, digest_size=20).digest())
        return keys[index]
