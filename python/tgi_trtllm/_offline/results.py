"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a stream, a call's first part has its id and name, and later parts its arguments."""

    index: int
    id: str
    name: str
    arguments: str
    """JSON text."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """One answer to a prompt."""

    text: str
    finish_reason: FinishReason | None
    """None only in a chunk that is not the last."""
    stop_reason: str | int | None
    """The stop string or stop token id that ended the answer."""
    token_ids: list[int]
    """With EOS and the tokens of a stop string."""
    reasoning: str
    tool_calls: list[ToolCall]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    """For each token, the likeliest ids and their log probabilities, likeliest first."""
    seed: int | None
    """Gives this answer again. None if it was greedy."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Chunk(Output):
    """What one token adds to an answer. Text that may start a stop string comes later."""

    prompt_index: int
    output_index: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The answers to one prompt. `text`, `token_ids` and `finish_reason` are the first one's."""

    outputs: list[Output] = field(default_factory=list)
    """`n` answers, or none if there is an error."""
    error: str | None = None
    prompt: str | None = None
    """The text that was given, or what the template made of the chat."""
    prompt_token_ids: list[int] = field(default_factory=list, repr=False)
    prompt_logprobs: list[float | None] | None = field(default=None, repr=False)
    """One for each token of the prompt; None for the first."""
    cached_tokens: int = 0

    @property
    def text(self) -> str:
        return self.outputs[0].text if self.outputs else ""

    @property
    def token_ids(self) -> list[int]:
        return self.outputs[0].token_ids if self.outputs else []

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.outputs[0].finish_reason if self.outputs else None
