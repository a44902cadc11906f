"""What the runner needs of a model."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import Attention, Batch


class Forward(NamedTuple):
    hidden: Tensor
    """[rows, width]: what `CausalModel.logits` reads."""
    taps: Tensor | None
    """[rows, taps, width]: the residual stream entering each layer asked for. The layer count
    itself names the stream after the last layer, before the final norm; one more, after it."""


class CausalModel(Protocol):
    vocab_size: int
    max_positions: int
    embedding: Tensor
    """[vocabulary, width]. A draft model may borrow it."""
    attention: Sequence[Attention]
    """Every layer that has a cache. The runner allocates them."""
    row_bytes: int
    """An upper estimate of the memory that a forward pass needs for each row."""
    capturable: bool
    """Whether a forward pass can be recorded as a CUDA graph."""
    has_fp8_weights: bool

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> Forward: ...

    def logits(self, hidden: Tensor) -> Tensor: ...
