"""Sampling in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.sample.noise import gumbel


class SamplerInput(NamedTuple):
    """How to sample a token from each row of logits."""

    options: Tensor
    """float32 [rows, 4]: temperature (0 is greedy), top-k, top-p and min-p."""
    seeds: Tensor
    positions: Tensor
    """With the seed, this fixes the noise, whatever else is in the batch."""


class SamplerOutput(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    normalizers: Tensor
    """Each row's log-sum-exp: a logit minus this is a log probability."""


def sample(logits: Tensor, how: SamplerInput) -> SamplerOutput:
    logits = logits.float()
    tokens = logits.argmax(dim=-1)
    for row in how.options[:, 0].nonzero().flatten().tolist():
        scores = truncate(logits[row : row + 1], how.options[row : row + 1])[0]
        # NaN counts as kept, so that a broken row still yields a token.
        kept = (scores != -torch.inf).nonzero().flatten()
        noise = gumbel(how.seeds[row], how.positions[row], kept)
        tokens[row] = kept[(scores[kept] + noise).argmax()]
    normalizers = logits.logsumexp(dim=-1)
    return SamplerOutput(tokens, logits.gather(1, tokens[:, None])[:, 0] - normalizers, normalizers)


def truncate(logits: Tensor, options: Tensor) -> Tensor:
    """Logits over the temperature, with -inf for what top-k, top-p and min-p drop, in that order.
    Equal logits are kept or dropped together."""
    temperature, top_k, top_p, min_p = options[:, :, None].unbind(dim=1)
    scores = (logits - logits.amax(dim=-1, keepdim=True)) / temperature
    floor = min_p.log()
    # Asking a GPU whether the sort is needed would make the host wait for it.
    if logits.is_cuda or bool(((top_k > 0) | (top_p < 1)).any()):
        ranked = scores.sort(dim=-1, descending=True).values
        size = ranked.shape[1]
        kth = ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=size), size).long() - 1)
        shares = ranked.masked_fill(ranked < kth, -torch.inf).softmax(dim=-1)
        wanted = ((shares.cumsum(dim=-1) < top_p) | (top_p >= 1)).sum(dim=-1, keepdim=True)
        floor = floor.maximum(kth).maximum(ranked.gather(1, wanted.clamp(max=size - 1)))
    return scores.masked_fill(scores < floor, -torch.inf)
