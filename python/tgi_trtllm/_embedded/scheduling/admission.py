"""Estimates whether the cache can carry one more sequence without preempting another."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from tgi_trtllm._embedded.cache.manager import CacheManager, Hit
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.scheduling.sequence import Sequence


class AdmissionEstimate:
    """Each sequence grows by a token a step until its limit, and then frees its pages.

    Most answers end well before their limit, so none is expected to outlast `horizon` steps.
    Preemption covers those that do.
    """

    def __init__(self, cache: CacheManager, running: Collection[Sequence], horizon: int) -> None:
        self._cache, self._running, self._horizon = cache, running, horizon
        self._table: NDArray[np.int64] | None = None
        """For each sequence: its steps left, groups that grow, and pages of its own."""

    def admits(self, sequence: Sequence, hit: Hit) -> bool:
        """After True, the caller adds the sequence to `running`."""
        if hit.free_pages < 0:
            return False
        # If nothing were ever freed and all still fitted, the exact peak would not matter.
        most_growth = (len(self._running) + 1) * self._horizon
        if self._table is None and most_growth <= self._cache.tokens_in(hit.free_pages):
            return True
        if self._table is None:
            self._table = self._describe(self._running)
        candidate = self._describe([sequence])
        candidate[2] = hit.owned_pages
        table = np.concatenate([self._table, candidate], axis=1)
        # Use peaks just before a sequence ends, when those with more steps left are still there.
        steps, rates, owned = self._table = table[:, table[0].argsort(kind="stable")]
        growth = steps * rates[::-1].cumsum()[::-1]
        freed = (owned.cumsum() - owned) * PAGE_SIZE
        return bool((growth - freed).max() <= hit.free_pages * PAGE_SIZE)

    def _describe(self, sequences: Collection[Sequence]) -> NDArray[np.int64]:
        lengths = np.array([len(one.tokens) for one in sequences])
        steps = np.array([one.limit for one in sequences]) - lengths
        owned = [one.allocation.owned for one in sequences]
        return np.array([steps.clip(max=self._horizon), self._cache.growing_groups(lengths), owned])
