"""Drafts with no model: what followed the last few tokens when they last occurred."""

from collections.abc import Sequence

from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import Attention, Batch
from tgi_trtllm._embedded.kernels.reference import Kernels
from tgi_trtllm._embedded.worker.state import State


class NgramDrafter:
    attention: Sequence[Attention] = ()
    taps: Sequence[int] = ()

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def propose(self, state: State, slots: Tensor, split_size: Tensor, splits: int) -> None:
        self._kernels.draft_ngrams(
            state.history, state.table, slots, state.last_position, state.next_tokens
        )

    def observe(self, batch: Batch, taps: Tensor, following: Tensor, newest: Tensor | None) -> None:
        """The device's history of tokens is all that it needs."""
