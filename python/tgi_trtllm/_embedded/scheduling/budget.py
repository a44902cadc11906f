"""How much prefill a step has room for."""

from dataclasses import dataclass
from math import sqrt

from tgi_trtllm._embedded.scheduling.schedule import ScheduledChunk
from tgi_trtllm._embedded.step import Capacity, attention_pairs

_UNITS_PER_STEP = 4
"""Attention cuts a chunk only to whole quarters of a full step. Less would leave processors idle,
and read the weights too often."""


@dataclass(slots=True)
class Budget:
    """A token costs more the longer its context is, so a step is limited in attention too."""

    tokens: int
    pairs: float
    """Of a query and a key."""
    unit: int

    @staticmethod
    def of(capacity: Capacity, decodes: int) -> "Budget":
        most = capacity.max_batched_tokens
        return Budget(most - decodes, capacity.max_attention_pairs, max(most // _UNITS_PER_STEP, 1))

    def half(self) -> "Budget":
        return Budget(self.tokens // 2, self.pairs / 2, self.unit)

    def room(self, start: int) -> int:
        """The most tokens of a chunk that starts at this position."""
        if self.pairs >= attention_pairs(start, start + self.tokens):
            return self.tokens
        affordable = int(sqrt(start**2 + 2 * max(self.pairs, 0))) - start
        return min(self.tokens, max(affordable // self.unit, 1) * self.unit)

    def spend(self, chunk: ScheduledChunk) -> None:
        filled = chunk.size >= self.room(chunk.start)
        self.pairs -= attention_pairs(chunk.start, chunk.end)
        self.tokens = 0 if filled or self.pairs <= 0 else self.tokens - chunk.size

    def reserve(self, chunk: ScheduledChunk) -> None:
        """As `spend`, but the next chunk still gets its least size."""
        self.pairs -= attention_pairs(chunk.start, chunk.end)
        self.tokens -= chunk.size
