"""What one step computes, and how that is told to the worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tgi_trtllm._embedded.scheduling.images import parts_in, rope_shift, rope_shifts
from tgi_trtllm._embedded.scheduling.sequence import NO_SLOT, Sequence
from tgi_trtllm._embedded.step import (
    PrefillChunk,
    SampleInput,
    SlotSetup,
    StepInput,
    TowerSlice,
    Transfer,
)


class ScheduledChunk(NamedTuple):
    """A prefill of `sequence.tokens[start:end]`."""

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
    """The scheduler's side of a step. It stays here, to match the output with its sequences."""

    drafts: int = 0
    speculating: list[Sequence] = field(default_factory=list)
    decoding: list[Sequence] = field(default_factory=list)
    chunks: list[ScheduledChunk] = field(default_factory=list)
    admitted: list[SlotSetup] = field(default_factory=list)
    new_pages: list[tuple[int, int, int, int]] = field(default_factory=list)
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    adapter_swaps: list[tuple[int, int]] = field(default_factory=list)
    transfer: Transfer | None = None
    tower_slice: TowerSlice | None = None
    sampling: list[Sequence] = field(default_factory=list)
    """Those that sample one token. `sample_input` settles it."""

    @property
    def tokens(self) -> int:
        decodes = len(self.speculating) * (1 + self.drafts) + len(self.decoding)
        return decodes + sum(chunk.size for chunk in self.chunks)

    @property
    def is_empty(self) -> bool:
        """A step without tokens may still prepare for later ones."""
        prepares = self.transfer or self.state_copies or self.admitted or self.new_pages
        return not (self.tokens or prepares)

    def admit(self, sequence: Sequence, adapter_slot: int | None) -> None:
        request = sequence.request
        setup = SlotSetup(
            sequence.slot,
            len(request.prompt),
            np.array(sequence.tokens[: sequence.num_computed], np.int32),
            request.sampling,
            request.logit_bias,
            request.min_new_tokens,
            request.stop_token_ids,
            request.top_n,
            sequence.constrained,
            sequence.captures and sequence.prefill is not None,
            request.allowed_token_ids,
            request.bad_words,
            sequence.allocation.state,
            adapter_slot,
        )
        self.admitted.append(setup)

    def drop_drafts(self) -> None:
        for sequence in self.speculating:
            sequence.in_flight -= self.drafts
        self.speculating, self.decoding = [], self.speculating + self.decoding

    def step_input(self) -> StepInput:
        decodes = self.speculating + self.decoding
        return StepInput(
            admitted=self.admitted,
            new_pages=np.array(self.new_pages, np.int64).reshape(-1, 4),
            decode_slots=np.array([sequence.slot for sequence in decodes], np.int64),
            decode_lengths=np.array([len(one.tokens) + one.in_flight for one in decodes], np.int64),
            speculating=len(self.speculating),
            drafts=self.drafts,
            chunks=[_prefill_chunk(chunk) for chunk in self.chunks],
            state_copies=self.state_copies,
            adapter_swaps=self.adapter_swaps,
            transfer=self.transfer,
            tower_slice=self.tower_slice,
        )

    def sample_input(self, masks: Mapping[int, NDArray[np.int32]]) -> SampleInput:
        """`masks` is by request id. It skips those that have paused or ended since `step_input`."""
        candidates = self.decoding + [chunk.sequence for chunk in self.chunks if chunk.is_last]
        skipped = []
        for index, sequence in enumerate(candidates):
            if sequence.paused or sequence.slot == NO_SLOT:
                sequence.in_flight = 0
                skipped.append(index)
            else:
                self.sampling.append(sequence)
        masked = (one for one in self.sampling if one.constrained) if masks else ()
        return SampleInput(skipped, {sequence.slot: masks[sequence.id] for sequence in masked})


def _prefill_chunk(chunk: ScheduledChunk) -> PrefillChunk:
    sequence, start, end = chunk
    tokens = np.array(sequence.tokens[start:end], np.int32)
    next_token = None if chunk.is_last else sequence.tokens[end]
    text = PrefillChunk(sequence.slot, start, tokens, next_token, sequence.scores_prompt)
    if not (images := sequence.images):
        return text
    parts = parts_in(images, start, end)
    shifts = rope_shifts(images, start, end) if parts and images[0].grid else None
    return text._replace(images=parts, rope_shift=rope_shift(images, end), token_shifts=shifts)
