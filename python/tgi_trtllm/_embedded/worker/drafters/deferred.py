"""Updates a draft model's cache for many small plain steps at once.

An update reads two of its weights, which would slow every step of one stream even while
speculation is off.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.step import StepInput
from tgi_trtllm._embedded.worker.drafters.base import Drafter

_TOKENS = 32
_MAX_SEQUENCES = 8


class _Step(NamedTuple):
    slots: Tensor
    positions: Tensor
    aux_states: Tensor
    following: Tensor


class DeferredUpdates:
    """It holds steps of one set of sequences, and catches up before a slot changes hands."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._slots: list[int] = []
        self._steps: list[_Step] = []
        self._batch: Batch | None = None

    def apply(self, step: StepInput) -> None:
        """Catches up, unless this is one more step like those that wait."""
        needs_cache = step.speculating or step.chunks or step.transfer
        if self._steps and (needs_cache or step.decode_slots.tolist() != self._slots):
            self._catch_up()

    def defer(self, step: StepInput, batch: Batch, aux_states: Tensor, sampled: Tensor) -> bool:
        """Whether it takes the step, which otherwise goes to `observe`."""
        count = len(sampled)
        if step.speculating or step.chunks or count < step.tokens or count > _MAX_SEQUENCES:
            return False
        # The next replay of the graph overwrites these.
        kept = (one[:count].clone() for one in (batch.slots, batch.positions, aux_states))
        self._steps.append(_Step._make((*kept, sampled)))
        self._slots, self._batch = step.decode_slots.tolist(), batch
        if len(self._steps) == _TOKENS // count:
            self._catch_up()
        return True

    def observe(
        self, batch: Batch, aux_states: Tensor, following: Tensor, newest: Tensor | None
    ) -> None:
        """Shows the draft model a step now, after those that wait."""
        self._catch_up()
        self._drafter.observe(batch, aux_states, following, newest)

    def _catch_up(self) -> None:
        if self._batch is None:
            return
        count = len(self._slots)
        # Repeating the last step keeps the size, and so the kernels, the same.
        steps = self._steps + self._steps[-1:] * (_TOKENS // count - len(self._steps))
        slots, positions, aux_states, following = map(torch.cat, zip(*steps, strict=True))
        slot_mappings = self._batch.cache.locate(slots, positions)
        batch = replace(self._batch, slots=slots, positions=positions, slot_mappings=slot_mappings)
        newest = torch.arange(len(slots) - count, len(slots), device=slots.device)
        self._drafter.observe(batch, aux_states, following, newest)
        self._steps, self._batch = [], None
