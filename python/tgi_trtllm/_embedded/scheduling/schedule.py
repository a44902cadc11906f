"""What one step computes."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tgi_trtllm._embedded.scheduling.sequence import Sequence


class Chunk(NamedTuple):
    """Known tokens to read: `sequence.tokens[start:end]`."""

    sequence: Sequence
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def is_last(self) -> bool:
        return self.end == self.sequence.prefill_end


@dataclass(slots=True)
class Schedule:
    """The batch's rows are those of `speculating`, then `decoding`, then `chunks`."""

    width: int = 1
    """Rows for each speculating sequence: its last token, then its drafts."""
    min_prompt_rows: int = 0
    speculating: list[Sequence] = field(default_factory=list)
    decoding: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    """Shortest first."""
    admitted: list[Sequence] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)
    """Slot, index in the sequence, and page."""

    @property
    def decode_rows(self) -> int:
        return len(self.speculating) * self.width + len(self.decoding)

    @property
    def rows(self) -> int:
        return self.decode_rows + sum(chunk.size for chunk in self.chunks)

    @property
    def padded_rows(self) -> int:
        """The smallest batch that may run it."""
        return max(self.rows, self.min_prompt_rows) if self.chunks else self.rows

    def drop_drafts(self) -> None:
        for sequence in self.speculating:
            sequence.in_flight -= self.width - 1
        self.speculating, self.decoding = [], self.speculating + self.decoding
