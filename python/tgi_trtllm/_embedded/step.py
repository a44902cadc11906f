"""The messages between the scheduler and a worker.

They are plain data, so they can cross a process boundary. A worker knows a sequence only by its
slot: its row in the device's tables, from admission until it ends or is preempted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tgi_trtllm._contract import Adapter, Sampling

ImageInputs = Mapping[str, Any]
"""As in `Image.inputs`."""


@dataclass(frozen=True)
class ImageSupport:
    """What the scheduler must know of a model that takes images."""

    token_id: int
    """The placeholder, which an embedding of an image replaces."""
    bidirectional_tokens: int
    """If an image's tokens see each other, and so share a step: the most that it may have."""
    patches_per_side: int | None
    """Set with M-RoPE: a token covers a square of this many patches across."""
    example: tuple[ImageInputs, int] = field(compare=False, repr=False)
    """An image for warm-up, and its count of tokens."""
    pauses: int = 0
    """How often the vision tower can interrupt its work on an image, at even intervals."""


@dataclass(frozen=True)
class Capacity:
    """What a worker can hold and run."""

    slots: int
    max_batched_tokens: int
    """At least `slots`, so that every running sequence can decode in every step."""
    pages: int
    max_length: int
    """At most what the pages hold, so that the oldest sequence can always go on."""
    windows: tuple[int | None, ...] = (None,)
    """One for each cache group."""
    key_lookahead: int = 0
    """How many tokens after its own a cache entry depends on."""
    drafts: int = 0
    max_speculative_tokens: int = 0
    """The largest step that may verify drafts, its prefill included."""
    speculates_beside_prefill: bool = True
    vocab_size: int = 0
    kernel_sizes: tuple[int, ...] = ()
    """The batch sizes, in tokens, from which another kernel takes over."""
    states: int = 0
    """Entries for recurrent states: more than `slots`, if the model has any."""
    max_attention_pairs: float = inf
    """Of a query and a key, in one step's prefill."""
    adapters: int = 0
    """Adapter slots: how many the device holds at once."""
    host_pages: int = 0
    host_states: int = 0
    """What the prefix cache's host tier holds."""
    model_implementation: Literal["native", "transformers"] = "native"
    images: ImageSupport | None = None
    """None if no vision tower is loaded."""


class SlotSetup(NamedTuple):
    """A sequence that takes a slot."""

    slot: int
    prompt_length: int
    cached_tokens: NDArray[np.int32]
    """Its prefix-cache hit, which no chunk will bring."""
    sampling: Sampling
    logit_bias: Sequence[tuple[int, float]] = ()
    min_new_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    top_n: int = 0
    constrained: bool = False
    """Whether `SampleInput.masks` may have one for it."""
    captures: bool = False
    """Whether to return the prompt's auxiliary hidden states."""
    allowed_token_ids: Sequence[int] = ()
    bad_words: Sequence[Sequence[int]] = ()
    state: int = 0
    """Its entry among the recurrent states."""
    adapter: int | None = None
    """Its adapter slot."""


class ImagePart(NamedTuple):
    """What a chunk has of one image."""

    key: bytes
    inputs: ImageInputs
    tokens: int
    """The placeholders of the whole image."""
    first: int
    offsets: NDArray[np.int64]
    """Where in the chunk its embeddings go, from `first` on."""


class TowerSlice(NamedTuple):
    """Some of the vision tower's work on an image that a later step's chunk has."""

    key: bytes
    inputs: ImageInputs
    pause: int
    """Where it stops: one of `ImageSupport.pauses`, counted from 1."""


class PrefillChunk(NamedTuple):
    slot: int
    start: int
    tokens: NDArray[np.int32]
    next_token: int | None = None
    """None for the last chunk, after which a token is sampled."""
    scores: bool = False
    """Whether to return the log probability of each token that follows one of `tokens`."""
    images: Sequence[ImagePart] = ()
    rope_shift: int = 0
    """What M-RoPE adds to the positions of the text after the chunk."""
    token_shifts: NDArray[np.int64] | None = None
    """[tokens, 3]: the same for its own tokens, in time, row and column, if it has `images`."""


def attention_pairs(start: int, end: int) -> float:
    """Of a query and a key, in a chunk with these positions."""
    return (end**2 - start**2) / 2


HostKind = Literal["page", "state"]


class HostCopy(NamedTuple):
    kind: HostKind
    to_host: bool
    on_device: int
    on_host: int


class Transfer(NamedTuple):
    """Copies to and from the host tier. They follow the step's state copies and all earlier
    transfers, and run beside its forward pass."""

    number: int
    copies: Sequence[HostCopy]
    """In order."""
    wait_for: int
    """The step overwrites what this transfer, or an earlier one, copies. 0 if there is none."""


@dataclass(frozen=True, slots=True)
class StepInput:
    """A batch holds the tokens of `decode_slots`, then those of `chunks`, in this order.

    Decoding names no token or position: the worker has them before the scheduler does. A step with
    a transfer may have no tokens, and is then not sampled.
    """

    admitted: Sequence[SlotSetup]
    new_pages: NDArray[np.int64]
    """[pages, 4]: cache group, slot, index in its block table, and page."""
    decode_slots: NDArray[np.int64]
    decode_lengths: NDArray[np.int64]
    """For each, a bound on its length after this step."""
    speculating: int
    """This many of the first `decode_slots` verify `drafts` tokens after their newest."""
    drafts: int
    chunks: Sequence[PrefillChunk]
    """Shortest first."""
    state_copies: Sequence[tuple[int, int]] = ()
    """Sources and targets among the recurrent states, to be copied in order before the step."""
    adapter_swaps: Sequence[tuple[int, int]] = ()
    """Adapter slots, and the id of the adapter that each holds from this step on."""
    transfer: Transfer | None = None
    tower_slice: TowerSlice | None = None

    @property
    def speculative_tokens(self) -> int:
        return self.speculating * (1 + self.drafts)

    @property
    def decode_tokens(self) -> int:
        return len(self.decode_slots) + self.speculating * self.drafts

    @property
    def tokens(self) -> int:
        return self.decode_tokens + sum(len(chunk.tokens) for chunk in self.chunks)

    @property
    def attention_pairs(self) -> float:
        return sum(attention_pairs(one.start, one.start + len(one.tokens)) for one in self.chunks)

    @property
    def has_images(self) -> bool:
        return any(chunk.images for chunk in self.chunks)

    def for_each_decode_token(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """Takes a value for each of `decode_slots`, and repeats it for that sequence's drafts."""
        if not self.speculating:
            return values
        repeated = values[: self.speculating].repeat(1 + self.drafts)
        return np.concatenate([repeated, values[self.speculating :]])


@dataclass(frozen=True, slots=True)
class SampleInput:
    """What the scheduler learns while the forward pass runs."""

    skipped: Sequence[int] = ()
    """Those that sample nothing, and so stay where they are. These index the plain decodes
    followed by the last chunks."""
    masks: Mapping[int, NDArray[np.int32]] = field(default_factory=dict)
    """Grammars' token bitmasks, by slot."""


class TopLogprobs(NamedTuple):
    """[positions, alternatives] each."""

    ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]


class PromptScores(NamedTuple):
    chunk: int
    """An index into `StepInput.chunks`."""
    start: int
    """These are the scores of the tokens after this position."""
    logprobs: NDArray[np.float32]
    top: TopLogprobs


@dataclass(slots=True)
class StepOutput:
    """`tokens` and `logprobs` have `1 + drafts` entries for each speculating sequence, then one for
    each plain decode and last chunk that was not skipped."""

    tokens: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    logprobs: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    accepted: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    """How many drafts of each speculating sequence were right."""
    top: tuple[list[int], TopLogprobs] | None = None
    """The entries that asked for alternatives, and those."""
    prompt_scores: list[PromptScores] = field(default_factory=list)
    hidden_states: dict[int, NDArray[np.uint8]] = field(default_factory=dict)
    """For each last chunk that captures, by index: [prompt tokens, layers, bytes]."""
    failed_images: Mapping[bytes, str] = field(default_factory=dict)
    """Why the vision tower failed, by `ImagePart.key`. All that follows such an image is wrong."""


class StepRunner(Protocol):
    """A worker, or a proxy for some. `forward` and `sample` queue work and do not wait for it.

    Each step is collected before the next is sampled, but the next `forward` may come first.
    """

    @property
    def capacity(self) -> Capacity: ...

    def forward(self, step: StepInput) -> None: ...

    def sample(self, sample: SampleInput) -> None: ...

    def collect(self) -> StepOutput:
        """Waits for the step that was sampled last."""

    def finished_transfer(self) -> int:
        """The number of the last one that is complete. It does not wait."""

    def load_adapter(self, adapter: Adapter) -> None:
        """Reads it into host memory, or raises `UserError`. Any thread may call this."""

    def drop_adapter(self, id: int) -> None:
        """No request uses it. Any thread may call this."""

    def close(self) -> None:
        """Another thread may call this, to end a step that waits for a rank."""
