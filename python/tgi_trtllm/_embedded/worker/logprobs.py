"""The likeliest alternatives to a token, and the log probabilities of a prompt's own tokens."""

from collections.abc import Callable, Iterator

import numpy as np
from torch import Tensor

from tgi_trtllm._embedded.step import PrefillChunk, PromptScores, TopLogprobs
from tgi_trtllm._embedded.worker.sampler import UPCAST_ROWS
from tgi_trtllm._embedded.worker.transfer import download, upload


def top_logprobs(logits: Tensor, normalizers: Tensor, count: int) -> TopLogprobs:
    values, ids = logits.topk(min(count, logits.shape[1]), dim=-1)
    return TopLogprobs(download(ids), download(values.float() - normalizers[:, None]))


def score_chunk(
    index: int,
    chunk: PrefillChunk,
    first: int,
    logits_of: Callable[[slice], Tensor],
    top_n: int,
) -> Iterator[PromptScores]:
    """The chunk starts at row `first` of the batch, whose rows `logits_of` takes."""
    following = chunk.tokens[1:]
    if chunk.next_token is not None:
        following = np.append(following, chunk.next_token)
    for start in range(0, len(following), UPCAST_ROWS):
        end = min(start + UPCAST_ROWS, len(following))
        logits = logits_of(slice(first + start, first + end)).float()
        ids = upload(following[start:end], logits.device)
        normalizers = logits.logsumexp(dim=-1)
        logprobs = logits.gather(1, ids[:, None])[:, 0] - normalizers
        top = top_logprobs(logits, normalizers, top_n)
        yield PromptScores(index, chunk.start + start, download(logprobs), top)
