"""The bridge's messages in Python. `backends/bridge/src` defines each field."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_total_tokens: int
    max_batch_size: int
    vocab_size: int


@dataclass(frozen=True)
class Capabilities:
    """The default is plain greedy decoding. The router refuses whatever is not listed."""

    options: Set[str] = frozenset()
    """Names as in `/info`, such as "sampling" and "min_p". An unknown one stops the start."""
    max_top_k: int | None = None
    max_top_n: int = 0
    model_implementation: str | None = None
    max_scored_tokens: int | None = None
    """The longest prompt that can have "prompt_logprobs"."""
    grammar_excludes_typical_p: bool = False


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int = 0


@dataclass(frozen=True, slots=True)
class Grammar:
    kind: Literal["json_schema", "regex", "ebnf"]
    source: str


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter in a local folder, as PEFT saves it."""

    id: int
    """Above 0 and never reused, so that no cached page outlives its adapter."""
    name: str
    path: str


@dataclass(frozen=True, slots=True)
class Image:
    """One image of a prompt, ready for the model's vision tower."""

    digest: bytes
    """Covers the pixels and all that shaped `inputs`."""
    start: int
    end: int
    """`prompt[start:end]` runs from its first image token to its last. Tokens that a processor
    puts between an image's tiles lie inside."""
    inputs: Mapping[str, Any]
    """numpy arrays, named and shaped as transformers' processor returns them for this image.
    With `normalization`, `pixel_values` is yet to be multiplied by its first entry, and to have its
    second added. Qwen's patches may have one frame, which stands for all."""


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt: Sequence[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    sampling: Sampling = Sampling()
    logit_bias: Sequence[tuple[int, float]] = ()
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[Sequence[int]] = ()
    grammar: Grammar | None = None
    logprobs: bool = False
    top_n: int = 0
    prompt_logprobs: bool = False
    cache_namespace: int = 0
    adapter: int = 0
    """An `Adapter.id`, or 0 for the base model."""
    priority: int = 0
    """Lower is served sooner and preempted later."""
    images: Sequence[Image] = ()
    """In the prompt's order. The prompt already holds a token for each of their embeddings."""
    reuse_prefix: bool = True
    """The router never turns this off. Warm-up does, to leave the prefix cache alone."""


@dataclass(frozen=True, slots=True)
class Cancel:
    id: int


class Token(NamedTuple):
    id: int
    logprob: float | None
    top: Sequence[tuple[int, float]] = ()


@dataclass(slots=True)
class Prefill:
    cached_tokens: int = 0
    queued_seconds: float | None = None
    logprobs: list[Token] = field(default_factory=list)


End = Literal["stop_token", "length", "failed"]


@dataclass(slots=True)
class Update:
    id: int
    tokens: list[Token] = field(default_factory=list)
    prefill: Prefill | None = None
    drafted: int = 0
    accepted: int = 0
    end: End | None = None
    error: str = ""
    """Why, when `end` is "failed"."""


@dataclass(slots=True)
class Step:
    """What one step produced.

    Most requests just get one more token. Those travel in three columns, which cost no Python
    object each; the rest are in `updates`. A request appears in one or the other.
    """

    ids: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)

    def as_updates(self) -> list[Update]:
        columns = zip(self.ids, self.tokens, self.logprobs, strict=True)
        return [
            Update(id, [Token(token, logprob)]) for id, token, logprob in columns
        ] + self.updates


@dataclass
class Stats:
    waiting: int = 0
    running: int = 0
    kv_tokens_used: int = 0
    kv_tokens_total: int = 0
    preemptions: int = 0
    prefill_steps: int = 0
    decode_steps: int = 0
    kv_block_size: int = 0
    host_tokens_used: int = 0
    host_tokens_total: int = 0
    host_tokens_restored: int = 0
