"""What a source of drafts does, and how it is run over a padded batch."""

from collections.abc import Sequence, Set
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.step import Capacity, StepInput
from tgi_trtllm._embedded.worker.batch import BatchPacker, Shape
from tgi_trtllm._embedded.worker.graphs import Graphs
from tgi_trtllm._embedded.worker.state import DeviceState

MAX_SPECULATIVE_TOKENS = 512
"""A larger step is compute-bound, so tokens spent on guesses cost more than they can save."""


class Drafter(Protocol):
    attention: Sequence[AttentionParams]
    """Its own layers, which follow the model's in the KV cache."""
    aux_layers: Sequence[int]
    """The model's hidden states that it reads."""
    key_lookahead: int
    """How many tokens after its own one of its cache entries depends on."""
    kernel_sizes: Set[int]

    def propose(
        self, state: DeviceState, slots: Tensor, split_size: Tensor, kv_splits: int
    ) -> None:
        """Fills `state.next_tokens[slots, 1:]`. This is recorded as a CUDA graph."""

    def observe(
        self, batch: Batch, aux_states: Tensor, following: Tensor, newest: Tensor | None
    ) -> None:
        """Sees every token before the next `propose`, if it has `aux_layers`.

        `following` is the token after each, and `newest` indexes those that the sequences' newest
        tokens were sampled from. The batch may join several steps: its slots, positions and slot
        mappings are valid, but not its tokens or tiles.
        """


class DraftRunner:
    def __init__(
        self,
        drafter: Drafter,
        state: DeviceState,
        packer: BatchPacker,
        graph_sizes: Sequence[int],
        capacity: Capacity,
    ) -> None:
        self._packer = packer
        most = min(capacity.max_speculative_tokens // (1 + capacity.drafts), capacity.slots)
        sizes = [size for size in graph_sizes if size < most] + [most] * bool(graph_sizes and most)

        def propose(packed: Tensor, size: int) -> None:
            drafter.propose(state, packed[2:], packed[:1], Shape.padded(size).kv_splits)

        self._graphs = Graphs(propose, self._blank, sizes, state.device)

    def propose(self, step: StepInput) -> None:
        count = step.speculating
        size = min(self._graphs.sizes_for(count), default=count)
        packed = self._blank(size)
        packed[0] = self._packer.split_size(step.decode_lengths[:count].tolist())
        packed[2 : 2 + count] = step.decode_slots[:count]
        self._graphs.replay(packed, size)

    def _blank(self, size: int) -> NDArray[np.int64]:
        """The split size, a gap for alignment, then the slots."""
        packed = np.full(2 + size, self._packer.padding_slot, dtype=np.int64)
        packed[0] = self._packer.split_size([])
        return packed
