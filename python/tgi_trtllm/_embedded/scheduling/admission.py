"""Foresees whether the cache can carry one more sequence without preempting another."""

from collections.abc import Collection

import numpy as np

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.scheduling.sequence import Sequence


class AdmissionEstimate:
    """Each sequence grows by a token a step until its limit, and then frees its pages.

    Most answers end well before their limit, so none is expected to outlast `horizon` steps.
    Preemption covers those that do.
    """

    def __init__(self, running: Collection[Sequence], horizon: int) -> None:
        self._horizon = horizon
        self._steps = [self._steps_left(sequence) for sequence in running]
        self._owned = [(len(sequence.pages) - sequence.shared) * PAGE_SIZE for sequence in running]

    def admits(self, sequence: Sequence, owned_pages: int, free_pages: int) -> bool:
        """Adds the sequence if it fits. `free_pages` is what its admission would leave."""
        self._steps.append(self._steps_left(sequence))
        self._owned.append(owned_pages * PAGE_SIZE)
        if self._peak_fits(free_pages * PAGE_SIZE):
            return True
        self._steps.pop()
        self._owned.pop()
        return False

    def _steps_left(self, sequence: Sequence) -> int:
        return min(sequence.limit - len(sequence.tokens), self._horizon)

    def _peak_fits(self, free_tokens: int) -> bool:
        if len(self._steps) * self._horizon <= free_tokens:
            return True
        # Use peaks just before a sequence ends, when those with more steps left are still there.
        steps = np.array(self._steps)
        order = steps.argsort()
        owned = np.array(self._owned)[order]
        growth = steps[order] * np.arange(len(steps), 0, -1)
        return bool((growth - (owned.cumsum() - owned)).max() <= free_tokens)
