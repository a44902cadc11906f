"""Requests and answers, with the names and fields of `text_generation.types`."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ._serialization import Record


class GrammarType(str, Enum):
    Json = "json"
    Regex = "regex"


@dataclass(kw_only=True)
class Grammar(Record):
    type: GrammarType | str
    value: str | dict[str, Any]
    """A JSON Schema, or a regular expression."""


class FinishReason(str, Enum):
    Length = "length"
    EndOfSequenceToken = "eos_token"
    StopSequence = "stop_sequence"


@dataclass(kw_only=True)
class InputToken(Record):
    id: int
    text: str
    logprob: float | None = None


@dataclass(kw_only=True)
class Token(Record):
    id: int
    text: str
    logprob: float | None = None
    special: bool


@dataclass(kw_only=True)
class _Sequence(Record):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None = None
    prefill: list[InputToken]
    """The prompt's tokens, under `decoder_input_details`."""
    tokens: list[Token]
    top_tokens: list[list[Token]] | None = None


@dataclass(kw_only=True)
class BestOfSequence(_Sequence):
    generated_text: str


@dataclass(kw_only=True)
class Details(_Sequence):
    best_of_sequences: list[BestOfSequence] | None = None
    """The samples of `best_of` that were not chosen."""


@dataclass(kw_only=True)
class Response(Record):
    generated_text: str
    details: Details


@dataclass(kw_only=True)
class StreamDetails(Record):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None = None
    input_length: int | None = None


@dataclass(kw_only=True)
class StreamResponse(Record):
    """One token. The last also has the whole text and the details."""

    token: Token
    top_tokens: list[Token] | None = None
    generated_text: str | None = None
    details: StreamDetails | None = None


@dataclass(kw_only=True)
class Tool(Record):
    type: str = "function"
    function: dict[str, Any]


@dataclass(kw_only=True)
class Message(Record):
    role: str
    content: str | None = None
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


@dataclass(kw_only=True)
class ChatCompletionComplete(Record):
    index: int
    message: Message
    logprobs: dict[str, Any] | None = None
    finish_reason: str


@dataclass(kw_only=True)
class Function(Record):
    name: str | None = None
    arguments: str = ""


@dataclass(kw_only=True)
class ChoiceDeltaToolCall(Record):
    """A call's first delta has its id and name; later ones have pieces of its arguments."""

    index: int
    id: str | None = None
    type: str | None = None
    function: Function = field(default_factory=Function)


@dataclass(kw_only=True)
class ChoiceDelta(Record):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ChoiceDeltaToolCall] | None = None


@dataclass(kw_only=True)
class Choice(Record):
    index: int
    delta: ChoiceDelta
    logprobs: dict[str, Any] | None = None
    finish_reason: str | None = None


@dataclass(kw_only=True)
class _Completion(Record):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str | None = None


@dataclass(kw_only=True)
class ChatComplete(_Completion):
    choices: list[ChatCompletionComplete]
    usage: dict[str, Any]


@dataclass(kw_only=True)
class ChatCompletionChunk(_Completion):
    choices: list[Choice]
    usage: dict[str, Any] | None = None


@dataclass(kw_only=True)
class TextToken(Record):
    """A token of a text, and the bytes of that text which it covers."""

    id: int
    text: str
    start: int
    stop: int


@dataclass(kw_only=True)
class Info(Record):
    model_id: str
    model_sha: str | None = None
    version: str
    max_input_tokens: int
    max_total_tokens: int
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_client_batch_size: int
