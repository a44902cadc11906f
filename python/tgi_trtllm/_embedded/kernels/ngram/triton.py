"""Finds n-gram drafts on the device, where the newest token is."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels import operands
from tgi_trtllm._embedded.kernels.attention.online_softmax import PAGE_SIZE
from tgi_trtllm._embedded.kernels.launch import power_of_two

_NGRAM = tl.constexpr(operands.NGRAM)
_BLOCK = tl.constexpr(1024)


def draft(
    history: Tensor, table: Tensor, slots: Tensor, last_position: Tensor, next_tokens: Tensor
) -> None:
    drafts = next_tokens.shape[1] - 1
    _draft[(len(slots),)](
        history,
        table,
        slots,
        last_position,
        next_tokens,
        table.shape[1],
        drafts,
        power_of_two(drafts),
    )


@triton.jit
def _tokens_at(history, pages, positions, last, newest):
    """-1 outside the sequence."""
    stored = (positions >= 0) & (positions < last)
    location = (
        tl.load(pages + positions // PAGE_SIZE, stored, 0) * PAGE_SIZE + positions % PAGE_SIZE
    )
    return tl.where(positions == last, newest, tl.load(history + location, stored, -1))


@triton.jit(do_not_specialize=["block_table_stride"])
def _draft(
    history, table, slots, last_position, next_tokens, block_table_stride,
    DRAFTS: tl.constexpr, DRAFT_BLOCK: tl.constexpr,
):  # fmt: skip
    slot = tl.load(slots + tl.program_id(0))
    last, pages = tl.load(last_position + slot), table + slot * block_table_stride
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
            wanted = _tokens_at(history, pages, last - back, last, newest)
            found = _tokens_at(history, pages, ends - back, last, newest)
            matching &= (ends >= back) & (found == wanted)
            lengths += matching.to(tl.int64)
        ranks = tl.maximum(ranks, tl.where(ends < last, lengths * last + ends, 0))
    best = tl.max(ranks) % last

    steps = tl.arange(0, DRAFT_BLOCK)
    drafts = _tokens_at(history, pages, best + 1 + steps % (last - best), last, newest)
    tl.store(next_tokens + 1 + steps, drafts, steps < DRAFTS)
