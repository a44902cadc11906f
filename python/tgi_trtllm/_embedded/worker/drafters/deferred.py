"""Shows a draft model many small plain steps at once.

Keeping its cache current reads two of its weights, which would slow every step of one stream
even while speculation is off.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import Batch
from tgi_trtllm._embedded.scheduling.schedule import Schedule
from tgi_trtllm._embedded.scheduling.sequence import Sequence
from tgi_trtllm._embedded.worker.drafters.base import Drafter

_ROWS = 32
_MAX_SEQUENCES = 8


class _Step(NamedTuple):
    slots: Tensor
    positions: Tensor
    slot_mapping: Tensor
    taps: Tensor
    following: Tensor


class DeferredUpdates:
    """It holds steps of one set of sequences, so none of its pages or slots has two owners."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._sequences: list[Sequence] = []
        self._steps: list[_Step] = []
        self._batch: Batch | None = None

    def apply(self, plan: Schedule) -> None:
        """Catches up, unless `plan` is one more step like those that wait."""
        if plan.speculating or plan.chunks or plan.decoding != self._sequences:
            self._catch_up()

    def defer(self, plan: Schedule, batch: Batch, taps: Tensor, sampled: Tensor) -> bool:
        """Whether it takes the step, which otherwise goes to `observe`."""
        rows = len(sampled)
        if plan.speculating or plan.chunks or rows < plan.rows or rows > _MAX_SEQUENCES:
            return False
        # The next replay of the graph overwrites these.
        kept = (
            one[:rows].clone() for one in (batch.slots, batch.positions, batch.slot_mapping, taps)
        )
        self._steps.append(_Step._make((*kept, sampled)))
        self._sequences, self._batch = plan.decoding, batch
        if len(self._steps) == _ROWS // rows:
            self._catch_up()
        return True

    def observe(self, batch: Batch, taps: Tensor, following: Tensor, newest: Tensor | None) -> None:
        """Shows the draft model a step now, after those that wait."""
        self._catch_up()
        self._drafter.observe(batch, taps, following, newest)

    def _catch_up(self) -> None:
        if self._batch is None:
            return
        rows = len(self._sequences)
        # Repeating the last step keeps the size, and so the kernels, the same.
        steps = self._steps + self._steps[-1:] * (_ROWS // rows - len(self._steps))
        slots, positions, slot_mapping, taps, following = map(torch.cat, zip(*steps, strict=True))
        batch = replace(self._batch, slots=slots, positions=positions, slot_mapping=slot_mapping)
        newest = torch.arange(len(slots) - rows, len(slots), device=slots.device)
        self._drafter.observe(batch, taps, following, newest)
        self._steps, self._batch = [], None
