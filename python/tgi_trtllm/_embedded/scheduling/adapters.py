"""Which adapter each of the device's adapter slots holds."""

from collections import Counter

from tgi_trtllm._embedded.cache.pages import PagePool


class AdapterSlots:
    """An adapter that no running sequence uses stays until its slot is needed. 0 is the base."""

    def __init__(self, size: int) -> None:
        self._pool = PagePool(size)
        self._users: Counter[int] = Counter()
        """Those in use longest come first."""
        self._swaps: list[tuple[int, int]] = []

    def take_swaps(self) -> list[tuple[int, int]]:
        """The slots that get another adapter before the next step, and those."""
        swaps, self._swaps = self._swaps, []
        return swaps

    def fits(self, adapter: int) -> bool:
        return not adapter or adapter in self._users or self._pool.free > 0

    def may_pass(self, adapter: int, first: int) -> bool:
        """Whether it fits, and would not keep `first` waiting for ever: while that has no slot, the
        adapter in use longest takes no more sequences."""
        return self.fits(adapter) and (self.fits(first) or adapter != next(iter(self._users), 0))

    def acquire(self, adapter: int) -> int | None:
        """Its slot. The caller has checked that it fits."""
        if not adapter:
            return None
        pool = self._pool
        self._users[adapter] += 1
        if adapter in pool.cached:
            pool.share([pool.cached[adapter]])
        else:
            pool.cache(pool.allocate(), adapter)
            self._swaps.append((pool.cached[adapter] - 1, adapter))
        return pool.cached[adapter] - 1

    def release(self, adapter: int) -> None:
        if adapter:
            self._pool.release([self._pool.cached[adapter]])
            self._users[adapter] -= 1
            if not self._users[adapter]:
                del self._users[adapter]
