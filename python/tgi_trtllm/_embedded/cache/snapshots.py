"""Who holds each recurrent state. Those that no sequence holds keep snapshots of prefixes."""

from tgi_trtllm._embedded.cache.host import HostTier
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

    def __init__(self, entries: int, host: HostTier | None = None) -> None:
        self._pool = PagePool(entries)
        self._host = host
        self._copies: list[tuple[int, int]] = []
        self._unstored: list[bytes] = []

    def take_copies(self) -> list[tuple[int, int]]:
        """Sources and targets since the last call, to be copied in order before the next step."""
        # Only now is it known which snapshots outlast the copies, which the host's come after.
        for key in self._unstored:
            if self._host and key in self._pool.cached:
                self._host.store("state", key, self._pool.cached[key])
        copies, self._copies, self._unstored = self._copies, [], []
        return copies

    def has(self, key: bytes) -> bool:
        return key in self._pool.cached or self.is_only_on_host(key)

    def is_only_on_host(self, key: bytes) -> bool:
        on_host = self._host is not None and key in self._host.entries["state"]
        return on_host and key not in self._pool.cached

    def allocate(self, snapshot: bytes | None) -> int:
        if snapshot is None:
            return self._allocate()
        if self._host and self.is_only_on_host(snapshot):
            self._host.restore("state", snapshot, entry := self._pool.allocate())
            return entry
        self._pool.share([source := self._pool.cached[snapshot]])
        self._copies.append((source, entry := self._allocate()))
        self.release(source)
        self._unstored.append(snapshot)
        return entry

    def snapshot(self, entry: int, key: bytes) -> None:
        if key not in self._pool.cached:
            self._copies.append((entry, copy := self._allocate()))
            self._pool.cache(copy, key)
            self.release(copy)
        self._unstored.append(key)

    def release(self, entry: int) -> None:
        self._pool.release([entry])

    def _allocate(self) -> int:
        entry = self._pool.allocate()
        if self._host:
            self._host.overwrite("state", entry)
        return entry
