"""Drafts with no model: what followed the last few tokens when they last occurred."""

from collections.abc import Sequence, Set

from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.ngram import draft_ngrams
from tgi_trtllm._embedded.worker.state import DeviceState


class NgramDrafter:
    attention: Sequence[AttentionParams] = ()
    aux_layers: Sequence[int] = ()
    key_lookahead = 0
    kernel_sizes: Set[int] = frozenset()

    def propose(
        self, state: DeviceState, slots: Tensor, split_size: Tensor, kv_splits: int
    ) -> None:
        draft_ngrams(state.gpu, state.history, slots, state.last_position, state.next_tokens)

    def observe(
        self, batch: Batch, aux_states: Tensor, following: Tensor, newest: Tensor | None
    ) -> None:
        """The device's history of tokens is all that it needs."""
