"""Keeps each constrained sequence's next mask ready, without holding up the others."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tgi_trtllm._embedded.scheduling.sequence import Sequence

_INLINE_SECONDS = 0.002
"""A grammar whose last mask took longer gets its next one on another thread."""
_THREADS = 4
_IDLE_WAIT_SECONDS = 0.005


class Constraint(Protocol):
    def mask(self) -> NDArray[np.int32]:
        """One bit for each token, set if it may come next."""

    def accept(self, token: int) -> None: ...


@dataclass(slots=True)
class _Guide:
    sequence: Sequence
    constraint: Constraint
    mask: NDArray[np.int32]
    seconds: float

    @staticmethod
    def at(sequence: Sequence, constraint: Constraint) -> "_Guide":
        started = time.thread_time()
        mask = constraint.mask()
        return _Guide(sequence, constraint, mask, time.thread_time() - started)


class Constraints:
    """A sequence is paused while another thread compiles its grammar or works out its mask."""

    def __init__(self) -> None:
        self.masks: dict[int, NDArray[np.int32]] = {}
        self._guides: dict[int, _Guide] = {}
        self._pending: dict[int, Future[_Guide]] = {}
        self._failed: list[tuple[int, str]] = []
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="grammar")

    @property
    def busy(self) -> bool:
        return bool(self._pending or self._failed)

    def add(self, sequence: Sequence, start: Callable[[], Constraint]) -> None:
        self._defer(sequence, lambda: _Guide.at(sequence, start()))

    def remove(self, id: int) -> None:
        self.masks.pop(id, None)
        self._guides.pop(id, None)
        if pending := self._pending.pop(id, None):
            pending.cancel()

    def advance(self, sequence: Sequence) -> None:
        """Call after each token of a sequence that goes on."""
        if (guide := self._guides.get(sequence.id)) is None:
            return
        token = sequence.tokens[-1]

        def next_guide() -> _Guide:
            guide.constraint.accept(token)
            return _Guide.at(sequence, guide.constraint)

        if guide.seconds > _INLINE_SECONDS:
            self._defer(sequence, next_guide)
        else:
            sequence.paused = True
            self._settle(sequence.id, next_guide)

    def poll(self, *, idle: bool) -> tuple[list[Sequence], list[tuple[int, str]]]:
        """The sequences whose grammar has just compiled, and the requests whose grammar failed.
        An engine with nothing else to do waits a moment for either."""
        if idle and self._pending:
            wait(self._pending.values(), _IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        compiled = []
        for id in [id for id, pending in self._pending.items() if pending.done()]:
            is_new = id not in self._guides
            if (guide := self._settle(id, self._pending.pop(id).result)) and is_new:
                compiled.append(guide.sequence)
        failed, self._failed = self._failed, []
        return compiled, failed

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _defer(self, sequence: Sequence, work: Callable[[], _Guide]) -> None:
        sequence.paused = True
        self._pending[sequence.id] = self._threads.submit(work)

    def _settle(self, id: int, result: Callable[[], _Guide]) -> _Guide | None:
        try:
            guide = self._guides[id] = result()
        except Exception as error:  # One request's grammar must not take the engine down.
            self._failed.append((id, f"the grammar could not be enforced: {error}"))
            return None
        self.masks[id] = guide.mask
        guide.sequence.paused = False
        return guide
