"""Each call as a request and a way to read its answer. The two clients add only the I/O."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypedDict, TypeVar

from typing_extensions import Unpack

from ._serialization import decode
from .types import Grammar, Info, Message, Response, StreamResponse, TextToken, Tool

T = TypeVar("T")
Messages = Sequence[Message | Mapping[str, Any]]


@dataclass(frozen=True)
class Call(Generic[T]):
    path: str
    body: dict[str, Any] | None
    """None for a GET."""
    read: Callable[[Any], T]
    """Takes the JSON of the answer, or of one event."""


class SamplingOptions(TypedDict, total=False):
    """The sampling options that every call takes as keywords. A new one goes here."""

    min_p: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | Sequence[float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    thinking_token_budget: int | None
    include_reasoning: bool | None
    min_tokens: int | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    cache_salt: str | None
    adapter_id: str | None
    priority: int | None


class ChatOptions(SamplingOptions, total=False):
    # `generate` has these seven as parameters, in the positions that `text-generation` gives them.
    temperature: float | None
    top_k: int | None
    top_p: float | None
    typical_p: float | None
    seed: int | None
    repetition_penalty: float | None
    frequency_penalty: float | None

    max_tokens: int | None
    stop: str | Sequence[str] | None
    n: int | None
    logprobs: bool | None
    top_logprobs: int | None
    tools: Sequence[Tool | Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    response_format: Grammar | Mapping[str, Any] | None
    stream_options: Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    extra_body: Mapping[str, Any] | None
    """Any other field of the request."""


def chat_call(kind: type[T], messages: Messages, stream: bool, options: ChatOptions) -> Call[T]:
    if name := _unknown(options, ChatOptions):
        raise TypeError(f"chat() has no option {name!r}; other fields go in extra_body")
    body = {"model": "tgi", "messages": messages, "stream": stream, **_given(options)}
    body.update(body.pop("extra_body", {}))
    return Call("/v1/chat/completions", body, partial(decode, kind))


def _unknown(options: Mapping[str, object], declared: type) -> str | None:
    """The server ignores fields that it does not know, so a misspelt option has to fail here."""
    return min(options.keys() - declared.__annotations__.keys(), default=None)


def _given(options: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _generate_body(arguments: dict[str, Any], *, stream: bool) -> dict[str, Any]:
    """`arguments` are named as TGI's parameters, apart from these four."""
    names = ("self", "prompt", "stop_sequences", "options")
    _, prompt, stop, options = (arguments.pop(name) for name in names)
    if name := _unknown(options, SamplingOptions):
        raise TypeError(f"{'generate_stream' if stream else 'generate'}() has no option {name!r}")
    parameters = _given({**arguments, **options, "stop": stop, "details": True})
    return {"inputs": prompt, "parameters": parameters, "stream": stream}


class Calls:
    """The signatures and descriptions that both clients' methods take on."""

    def generate(
        self,
        prompt: str,
        do_sample: bool = False,
        max_new_tokens: int | None = 20,
        best_of: int | None = None,
        repetition_penalty: float | None = None,
        frequency_penalty: float | None = None,
        return_full_text: bool = False,
        seed: int | None = None,
        stop_sequences: Sequence[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        truncate: int | None = None,
        typical_p: float | None = None,
        watermark: bool = False,
        decoder_input_details: bool = False,
        top_n_tokens: int | None = None,
        grammar: Grammar | Mapping[str, Any] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Call[Response]:
        """Continues `prompt`. With `max_new_tokens=None`, up to the end of the context."""
        body = _generate_body(dict(locals()), stream=False)
        return Call("", body, lambda answers: decode(Response, answers[0]))

    def generate_stream(
        self,
        prompt: str,
        do_sample: bool = False,
        max_new_tokens: int | None = 20,
        repetition_penalty: float | None = None,
        frequency_penalty: float | None = None,
        return_full_text: bool = False,
        seed: int | None = None,
        stop_sequences: Sequence[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        truncate: int | None = None,
        typical_p: float | None = None,
        watermark: bool = False,
        top_n_tokens: int | None = None,
        grammar: Grammar | Mapping[str, Any] | None = None,
        **options: Unpack[SamplingOptions],
    ) -> Call[StreamResponse]:
        """Continues `prompt`, a token at a time. Closing the generator cancels the request."""
        body = _generate_body(dict(locals()), stream=True)
        return Call("", body, partial(decode, StreamResponse))

    def tokenize(self, text: str) -> Call[list[TextToken]]:
        """The tokens that `generate` would make of `text`."""
        return Call("/tokenize", {"inputs": text}, partial(decode, list[TextToken]))

    def info(self) -> Call[Info]:
        """The model, the server's version and its limits."""
        return Call("/info", None, partial(decode, Info))
