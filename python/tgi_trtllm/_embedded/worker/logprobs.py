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
    hidden: Tensor,
    logits_of: Callable[[Tensor], Tensor],
    top_n: int,
) -> Iterator[PromptScores]:
    """`hidden` starts at the chunk's first token."""
    following = chunk.tokens[1:]
    if chunk.next_token is not None:
        following = np.append(following, chunk.next_token)
    for start in range(0, len(following), UPCAST_ROWS):
        ids = upload(following[start : start + UPCAST_ROWS], hidden.device)
        logits = logits_of(hidden[start : start + len(ids)]).float()
        normalizers = logits.logsumexp(dim=-1)
        logprobs = logits.gather(1, ids[:, None])[:, 0] - normalizers
        top = top_logprobs(logits, normalizers, top_n)
        yield PromptScores(index, chunk.start + start, download(logprobs), top)
