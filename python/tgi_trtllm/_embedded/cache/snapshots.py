"""Who holds each recurrent state. Those that no sequence holds keep snapshots of prefixes."""

from tgi_trtllm._embedded.cache.pages import PagePool
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE

_LEAST_GAIN = 2 * PAGE_SIZE
"""A snapshot ends a chunk early and copies a state, which fewer skipped tokens would not repay."""
_VARIABLE_TAIL = 8
"""The last tokens of a chat prompt, such as an opened reasoning block, are not in the next turn."""


def snapshot_positions(hit: int, branch: int, length: int) -> list[int]:
    """Where in a prompt a later one is likely to resume: near its end, and at `branch`, where it
    leaves an earlier prompt. `hit` is where its own prefill starts."""
    positions: list[int] = []
    for position in sorted({branch, (length - _VARIABLE_TAIL) // PAGE_SIZE * PAGE_SIZE}):
        if position >= max(positions, default=hit) + _LEAST_GAIN:
            positions.append(position)
    return positions


class StatePool:
    """It has at least one entry more than there are slots, so an entry is always free."""

    def __init__(self, entries: int) -> None:
        self._pool = PagePool(entries)
        self._copies: list[tuple[int, int]] = []

    def take_copies(self) -> list[tuple[int, int]]:
        """Sources and targets since the last call, to be copied in order before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def has(self, key: bytes) -> bool:
        return key in self._pool.cached

    def allocate(self, snapshot: bytes | None) -> int:
        if snapshot is None:
            return self._pool.allocate()
        self._pool.share([source := self._pool.cached[snapshot]])
        self._copies.append((source, entry := self._pool.allocate()))
        self.release(source)
        return entry

    def snapshot(self, entry: int, key: bytes) -> None:
        if not self.has(key):
            self._copies.append((entry, copy := self._pool.allocate()))
            self._pool.cache(copy, key)
            self.release(copy)

    def release(self, entry: int) -> None:
        self._pool.release([entry])
