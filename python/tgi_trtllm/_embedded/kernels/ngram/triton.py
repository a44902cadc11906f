"""Finds n-gram drafts on the device, where the newest token is."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two
from tgi_trtllm._embedded.kernels.ngram.reference import NGRAM

_NGRAM = tl.constexpr(NGRAM)
_BLOCK = tl.constexpr(1024)


def draft_ngrams(
    gpu: Gpu, history: Tensor, slots: Tensor, last_position: Tensor, next_tokens: Tensor
) -> None:
    drafts = next_tokens.shape[1] - 1
    _draft[(len(slots),)](
        history, slots, last_position, next_tokens, history.shape[1], drafts, power_of_two(drafts)
    )


@triton.jit
def _tokens_at(history, positions, last, newest):
    """-1 outside the sequence."""
    stored = (positions >= 0) & (positions < last)
    return tl.where(positions == last, newest, tl.load(history + positions, stored, -1))


@triton.jit(do_not_specialize=["history_stride"])
def _draft(
    history, slots, last_position, next_tokens, history_stride,
    DRAFTS: tl.constexpr, DRAFT_BLOCK: tl.constexpr,
):  # fmt: skip
    slot = tl.load(slots + tl.program_id(0))
    last = tl.load(last_position + slot)
    history += slot * history_stride
    if last == 0:
        return
    next_tokens += slot * (1 + DRAFTS)
    newest = tl.load(next_tokens)

    ranks = tl.zeros([_BLOCK], tl.int64)
    for start in range(0, last, _BLOCK):
        ends = start + tl.arange(0, _BLOCK)
        matching = ends < last
        lengths = tl.zeros([_BLOCK], tl.int64)
        for back in tl.static_range(_NGRAM):
            wanted = _tokens_at(history, last - back, last, newest)
            found = _tokens_at(history, ends - back, last, newest)
            matching &= (ends >= back) & (found == wanted)
            lengths += matching.to(tl.int64)
        ranks = tl.maximum(ranks, tl.where(ends < last, lengths * last + ends, 0))
    best = tl.max(ranks) % last

    steps = tl.arange(0, DRAFT_BLOCK)
    drafts = _tokens_at(history, best + 1 + steps % (last - best), last, newest)
    tl.store(next_tokens + 1 + steps, drafts, steps < DRAFTS)
