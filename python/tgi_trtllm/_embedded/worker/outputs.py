"""A step's results, on their way from the device."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tgi_trtllm._embedded.scheduling.schedule import Chunk
from tgi_trtllm._embedded.scheduling.sequence import Sequence
from tgi_trtllm._embedded.worker.transfer import Event, download


class Top(NamedTuple):
    """The likeliest tokens of some rows."""

    ids: Tensor
    logprobs: Tensor

    @staticmethod
    def of(logits: Tensor, normalizers: Tensor, count: int) -> "Top":
        values, ids = logits.topk(min(count, logits.shape[1]), dim=-1)
        return Top(download(ids), download(values.float() - normalizers[:, None]))

    def rows(self) -> list[list[tuple[int, float]]]:
        pairs = zip(self.ids.tolist(), self.logprobs.tolist(), strict=True)
        return [list(zip(ids, logprobs, strict=True)) for ids, logprobs in pairs]


class PromptScores(NamedTuple):
    """The log probabilities of the tokens that follow a chunk's positions."""

    chunk: Chunk
    logprobs: Tensor
    top: Top


@dataclass
class Results:
    """Nothing here may be read before the event is passed.

    `tokens` and `logprobs` have `width` entries for each of `speculating`, then one for each of
    `plain`.
    """

    width: int
    speculating: list[Sequence]
    plain: list[Sequence]
    read_prompts: bool
    event: Event = field(init=False)
    tokens: Tensor | None = None
    logprobs: Tensor | None = None
    accepted: Tensor | None = None
    """How many drafts of each speculating sequence were right."""
    top: tuple[list[int], Top] | None = None
    """The entries that asked for alternatives, and those."""
    prompt_scores: list[PromptScores] = field(default_factory=list)
