"""What a source of drafts does, and how it is run over a padded batch."""

from collections import abc
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import Attention, Batch
from tgi_trtllm._embedded.scheduling.sequence import Sequence
from tgi_trtllm._embedded.worker.batch import Layout, Shape
from tgi_trtllm._embedded.worker.graphs import Graphs
from tgi_trtllm._embedded.worker.state import State

MAX_SPECULATIVE_TOKENS = 512
"""A larger step is bound by arithmetic, so rows spent on guesses cost more than they can save."""


class Drafter(Protocol):
    attention: abc.Sequence[Attention]
    """Its own layers that need a cache. They share the model's pages."""
    taps: abc.Sequence[int]
    """The model's states that it reads."""

    def propose(self, state: State, slots: Tensor, split_size: Tensor, splits: int) -> None:
        """Fills `state.next_tokens[slots, 1:]`. This is recorded as a graph."""

    def observe(self, batch: Batch, taps: Tensor, following: Tensor, newest: Tensor | None) -> None:
        """Sees every row before the next `propose`, if there are `taps`. `following` is the token
        after each row, and `newest` lists the rows that the sequences' newest tokens were sampled
        from. The rows may be of several steps, so only their places in `batch` hold."""


class Drafting:
    def __init__(
        self, drafter: Drafter, state: State, layout: Layout, buckets: abc.Sequence[int], rows: int
    ) -> None:
        self._layout = layout
        most = min(rows // state.next_tokens.shape[1], state.padding_slot)
        sizes = [size for size in buckets if size < most] + ([most] if buckets and most else [])

        def propose(packed: Tensor, size: int) -> None:
            drafter.propose(state, packed[2:], packed[:1], Shape.padded(size).splits)

        self._graphs = Graphs(propose, lambda size: self._pack([], size), sizes, state.device)

    def propose(self, sequences: list[Sequence]) -> None:
        size = min(self._graphs.sizes_for(len(sequences)), default=len(sequences))
        self._graphs.replay(self._pack(sequences, size), size)

    def _pack(self, sequences: list[Sequence], size: int) -> NDArray[np.int64]:
        """The split size, a gap for alignment, then the slots."""
        packed = np.full(2 + size, self._layout.padding_slot, dtype=np.int64)
        packed[0] = self._layout.split_size([len(sequence.tokens) for sequence in sequences])
        packed[2 : 2 + len(sequences)] = [sequence.slot for sequence in sequences]
        return packed
