"""Estimates whether the cache can carry one more sequence without preempting another."""

from collections.abc import Collection

import numpy as np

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
        self._sequences: list[tuple[int, int, int]] = []
        """Each one's steps left, groups that grow, and pages of its own."""

    def admits(self, sequence: Sequence, hit: Hit) -> bool:
        """After True, the caller adds the sequence to `running`."""
        if hit.free_pages < 0:
            return False
        # If nothing were ever freed and all still fitted, the exact peak would not matter.
        most_growth = (len(self._running) + 1) * self._horizon
        if not self._sequences and most_growth <= self._cache.tokens_in(hit.free_pages):
            return True
        sequences = self._sequences or [
            self._describe(one, self._cache.owned_pages(one.allocation)) for one in self._running
        ]
        self._sequences = [*sequences, self._describe(sequence, hit.owned_pages)]
        # Use peaks just before a sequence ends, when those with more steps left are still there.
        table = np.array(self._sequences)
        steps, rates, owned = table[table[:, 0].argsort()].T
        growth = steps * rates[::-1].cumsum()[::-1]
        freed = (owned.cumsum() - owned) * PAGE_SIZE
        return bool((growth - freed).max() <= hit.free_pages * PAGE_SIZE)

    def _describe(self, sequence: Sequence, owned_pages: int) -> tuple[int, int, int]:
        length = len(sequence.tokens)
        steps = min(sequence.limit - length, self._horizon)
        return steps, self._cache.growing_groups(length), owned_pages
