"""What a caller may ask for."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from tgi_trtllm._errors import UserError


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. Each field means what it does on the server's `/v1/completions`.

    A request that samples takes what it leaves unset from the model's `generation_config.json`.
    """

    max_tokens: int | None = None
    """By default, and at most, the room left in the context."""
    min_tokens: int | None = None
    temperature: float | None = None
    """0 is greedy."""
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    thinking_token_budget: int | None = None
    """For chats."""
    include_reasoning: bool | None = None
    """For chats."""
    n: int | None = None
    best_of: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    """By default on for text, and off for a chat, whose template writes them."""
    truncate_prompt_tokens: int | None = None
    """Keeps only the last so many tokens of the prompt; -1 for as many as fit."""
    logprobs: int | None = None
    """Reports each token's log probability, and those of so many likeliest tokens."""
    prompt_logprobs: bool = False
    cache_salt: str | None = None
    """Cached prefixes are shared only among requests with the same salt."""
    adapter_id: str | None = None
    """The name of one of the engine's `lora_adapters`."""
    priority: int | None = None
    """Lower is served sooner. The default is 0."""
    response_format: Mapping[str, Any] | None = None
    """OpenAI's, such as `{"type": "json_object"}`."""
    structured_outputs: Mapping[str, Any] | None = None
    """One of `{"json": schema}`, `{"regex": text}` and `{"choice": [...]}`."""


class ChatOptions(TypedDict, total=False):
    """Each means what it does on the server's `/v1/chat/completions`."""

    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any]


_SAMPLING_NAMES = frozenset(field.name for field in fields(SamplingParams))
# What vLLM and transformers call them.
_OUR_NAMES = {
    "max_new_tokens": "max_tokens",
    "lora_request": "adapter_id",
    "guided_decoding": "structured_outputs",
}


def sampling_params(given: SamplingParams | Mapping[str, Any] | None) -> SamplingParams:
    if isinstance(given, SamplingParams):
        return given
    if not isinstance(given, Mapping | None):
        kind = type(given).__name__
        raise UserError(f"Sampling parameters must be a SamplingParams or a dict, not {kind}.")
    values = {name: value for name, value in (given or {}).items() if value is not None}
    require_known(values, _SAMPLING_NAMES, "a sampling parameter")
    return SamplingParams(**values)


def require_known(names: Collection[str], known: Collection[str], what: str) -> None:
    for name in names:
        if name in known:
            continue
        close = difflib.get_close_matches(_OUR_NAMES.get(name, str(name)), known, n=1, cutoff=0.8)
        hint = f"Use `{close[0]}`." if close else f"The choices: {', '.join(sorted(known))}."
        raise UserError(f"`{name}` is not {what}. {hint}")
