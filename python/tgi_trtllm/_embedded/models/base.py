"""What the worker needs of a model."""

from collections.abc import Callable, Sequence, Set
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import Recurrent
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch


class Forward(NamedTuple):
    hidden: Tensor
    """[tokens, hidden size]: what `CausalModel.logits` reads."""
    aux_states: Tensor | None
    """[tokens, auxiliary layers, hidden size]: the residual stream entering each layer asked for.
    The layer count names the stream after the last layer, and one more the final norm's result."""
    finish: Callable[[Tensor, Batch], None] | None = None
    """Set if the pass stopped early. It completes these rows of `hidden`, given a batch of them."""


class CausalModel(Protocol):
    vocab_size: int
    max_positions: int
    depth: int
    hidden_size: int
    dtype: torch.dtype
    """Of its activations."""
    attention: Sequence[AttentionParams]
    """Every layer that has a KV cache, in the cache's order."""
    recurrent: Sequence[Recurrent]
    """Every layer that has a recurrent state."""
    kernel_sizes: Set[int]
    """The batch sizes, in tokens, from which one of its matmuls takes another kernel."""
    unrounded_tokens: int | None
    """Set if its weight format rounds the activations of larger batches than this."""

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        """Unscaled, as a draft model shares it."""

    def forward(self, batch: Batch, aux_layers: Sequence[int] = ()) -> Forward: ...

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        """`hidden` has some of the batch's tokens."""
