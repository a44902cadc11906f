"""Gives each sequence its pages in every cache group. The scheduler sees nothing else of them."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from math import inf
from struct import pack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tgi_trtllm._embedded.cache.groups import CacheGroup
from tgi_trtllm._embedded.cache.host import HostTier
from tgi_trtllm._embedded.cache.pages import SCRATCH_PAGE, PagePool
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


class ImageSpan(NamedTuple):
    start: int
    end: int
    key: bytes
    """Stands for its content, of which the tokens say nothing."""
    whole: bool
    """Whether its tokens see each other, so that no chunk or cache hit may end among them."""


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
    images: Sequence[ImageSpan] = ()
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
    stored: int = 0
    """How many of its pages have been offered to the host tier."""
    restoring: int = 0
    """The transfer that brings part of its hit from the host tier, until that has finished."""
    restored: list[tuple[int, int]] = field(default_factory=list)
    """The group and the index of each page that it brings."""

    def uncut(self, position: int) -> tuple[int, int]:
        """The nearest positions, down and up, at which a chunk or a cache hit may end."""
        for start, end, _, whole in self.images:
            if whole and start < position < end:
                return start, end
        return position, position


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
    on_host: list[tuple[int, int]]
    """The group and the index of each page that is only in the host tier."""


class CacheManager:
    def __init__(
        self,
        groups: Sequence[CacheGroup],
        pages: int,
        key_lookahead: int = 0,
        states: int = 0,
        host: HostTier | None = None,
    ) -> None:
        """`key_lookahead` is how many tokens after its own a cache entry depends on."""
        self.pool = PagePool(pages)
        self.states = StatePool(states, host) if states else None
        self.host = host
        self._arriving: set[tuple[int, bytes]] = set()
        """The first page of each prefix that is being restored."""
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

        cached, hosted = self.pool.cached, self.host.entries["page"] if self.host else ()

        def is_cached(group: int, index: int) -> bool:
            return (key := (group, self._key(allocation, index))) in cached or key in hosted

        def longest(hit: int, states: StatePool | None) -> int:
            agreed = None
            while hit != agreed:
                agreed = hit
                for number, group in enumerate(self._groups):
                    hit = group.longest_hit(partial(is_cached, number), hit)
                while states and hit and not states.has(self._key(allocation, hit - 1)):
                    hit -= 1
                hit = allocation.uncut(hit * PAGE_SIZE)[0] // PAGE_SIZE
            return hit

        paged = longest(reusable_tokens // PAGE_SIZE if allocation.reuses else 0, None)
        hit = longest(paged, self.states) if self.states else paged

        length, tables, owned, unheld = len(allocation.tokens), [], 0, 0
        on_host: list[tuple[int, int]] = []
        for number, group in enumerate(self._groups):
            first = group.first_needed(hit * PAGE_SIZE)
            pages = [cached.get((number, key), SCRATCH_PAGE) for key in allocation.keys[first:hit]]
            if hosted:
                on_host += [(number, at) for at, page in enumerate(pages, first) if not page]
            tables.append(BlockTable(first, pages))
            owned += min(group.pages_held(length), pages_for(length) - hit)
            unheld += self.pool.unheld(pages)
        free = self.pool.free - owned - unheld - len(on_host)
        return Hit(hit * PAGE_SIZE, tables, owned, free, paged * PAGE_SIZE, on_host)

    def is_arriving(self, allocation: Allocation, hit: Hit) -> bool:
        """Whether another sequence is restoring this prefix, which can then be shared."""
        return bool(self._arriving & self._first_key(allocation, hit.on_host))

    def share_page(self, one: Allocation, other: Allocation, position: int) -> bool:
        """Whether the page of this position is the same in both, so one can reuse the other's."""
        index = position // PAGE_SIZE
        end = (index + 1) * PAGE_SIZE + self._lookahead
        if not (one.reuses and other.reuses) or end >= min(len(one.tokens), len(other.tokens)):
            return False
        return self._key(one, index) == self._key(other, index)

    def admit(self, allocation: Allocation, slot: int, hit: Hit) -> None:
        allocation.slot, allocation.tables = slot, hit.tables
        allocation.shared = allocation.cached = allocation.stored = hit.tokens // PAGE_SIZE
        for table in hit.tables:
            self.pool.share(filter(None, table.pages))
        if self.host and hit.on_host:
            self._restore(self.host, allocation, hit.on_host)
        for number, table in enumerate(hit.tables):
            indexed = enumerate(table.pages, table.first)
            self._new_pages += [(number, slot, index, page) for index, page in indexed]
        for number, group in enumerate(self._groups):
            self._extend(allocation, number, group.reserved(len(allocation.tokens)))
        allocation.length = min(table.end for table in hit.tables) * PAGE_SIZE
        if self.states:
            snapshot = self._key(allocation, allocation.shared - 1) if hit.tokens else None
            if self.host and snapshot and self.states.is_only_on_host(snapshot):
                allocation.restoring = self.host.planned
            allocation.state = self.states.allocate(snapshot)
            if allocation.reuses:
                length = len(allocation.tokens)
                allocation.snapshots = snapshot_positions(hit.tokens, hit.paged_tokens, length)

    def finish_restoring(self, allocation: Allocation) -> bool:
        """False while its transfer is under way. Only then may others share what it brings."""
        if self.host and allocation.restoring > self.host.finished:
            return False
        for number, index in allocation.restored:
            table = allocation.tables[number]
            self.pool.cache(table.pages[index - table.first], (number, allocation.keys[index]))
        self._end_restoring(allocation)
        return True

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
        if self.host:
            self._store(self.host, allocation, range(allocation.stored, allocation.cached))
            allocation.stored = allocation.cached
        if not self._has_windows:
            return
        for group, table in zip(self._groups, allocation.tables, strict=True):
            if (behind := group.first_needed(computed) - table.first) > 0:
                self.pool.release(table.pages[:behind])
                del table.pages[:behind]
                allocation.owned -= min(behind, max(table.first + behind - allocation.shared, 0))
                table.first += behind

    def release(self, allocation: Allocation) -> None:
        if self.host:
            # Last page first, so that a prefix is evicted from its end.
            first = min(table.first for table in allocation.tables)
            self._store(self.host, allocation, reversed(range(first, allocation.cached)))
            self._end_restoring(allocation)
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
            if self.host:
                self.host.overwrite("page", page)
            self._new_pages.append((number, allocation.slot, index, page))

    def _store(self, host: HostTier, allocation: Allocation, indexes: Iterable[int]) -> None:
        """Steps that compute these pages have been queued."""
        for index in indexes:
            for number, table in enumerate(allocation.tables):
                if index >= table.first:
                    key = number, allocation.keys[index]
                    host.store("page", key, table.pages[index - table.first])

    def _restore(
        self, host: HostTier, allocation: Allocation, pages: list[tuple[int, int]]
    ) -> None:
        for number, index in pages:
            table = allocation.tables[number]
            table.pages[index - table.first] = page = self.pool.allocate()
            host.restore("page", (number, allocation.keys[index]), page)
        allocation.restoring, allocation.restored = host.planned, pages
        self._arriving |= self._first_key(allocation, pages)

    def _end_restoring(self, allocation: Allocation) -> None:
        self._arriving -= self._first_key(allocation, allocation.restored)
        allocation.restoring, allocation.restored = 0, []

    def _first_key(
        self, allocation: Allocation, pages: list[tuple[int, int]]
    ) -> set[tuple[int, bytes]]:
        return {(number, allocation.keys[index]) for number, index in pages[:1]}

    def _key(self, allocation: Allocation, index: int) -> bytes:
        """A digest of the namespace, the adapter, and each token and image behind the page."""
        keys = allocation.keys
        while len(keys) <= index:
            start = len(keys) * PAGE_SIZE
            content = allocation.tokens[start : start + PAGE_SIZE + self._lookahead].tobytes()
            for image in allocation.images:
                if start <= image.start < start + PAGE_SIZE:
                    content += pack("<QQQ", image.start, image.end, len(image.key)) + image.key
            parent = keys[-1] if keys else pack("<QQ", allocation.namespace, allocation.adapter)
            keys.append(blake2b(parent + content, digest_size=20).digest())
        return keys[index]
