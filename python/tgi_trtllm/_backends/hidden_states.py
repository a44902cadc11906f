"""How a backend gives out a model's hidden states, for `capture`."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from torch import Tensor


class Prompt(NamedTuple):
    number: int
    """Names the prompt in what is returned, and in messages."""
    ids: list[int]


class HiddenStates(NamedTuple):
    number: int
    states: "Tensor"
    """[tokens, layers, hidden size] on the host."""


class Failure(NamedTuple):
    number: int
    reason: str


Step = list[HiddenStates | Failure]
"""The prompts that one step of the model has finished, which may be none."""


class HiddenStateReader(Protocol):
    """A loaded model that keeps the states of some layers.

    Layer `n` means the residual stream that enters it. The model's depth means the last layer's
    output, and one more means that output after the final norm.
    """

    max_tokens: int
    vocab_size: int

    def read(self, prompts: Iterable[Prompt]) -> Iterator[Step]:
        """Finishes each prompt once, in any order. The prompts are within the two limits."""

    def close(self) -> None: ...
