"""Chooses each token's experts, and lists each expert's tokens."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs
from tgi_trtllm._embedded.kernels.matmul.fused_gemv import SMALL, gemv
from tgi_trtllm._embedded.kernels.matmul.sizes import SMALL_MATMUL_TOKENS
from tgi_trtllm._embedded.kernels.moe.reference import SHARED_LOGITS, Gating, Routing
from tgi_trtllm._embedded.kernels.norm_act.triton import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, source_of


class Groups(NamedTuple):
    assignments: Tensor
    """int32 [experts, tokens]: each expert's, in order. The rest of its row is unset."""
    counts: Tensor
    """int32 [experts]"""


def router_logits(gpu: Gpu, x: Activations, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if (tokens := len(source_of(x))) > SMALL_MATMUL_TOKENS:
        return functional.linear(materialize(gpu, x), weight, bias)
    return gemv(gpu, x, weight, bias, tiling=SMALL if tokens > 1 else None)


def route(gpu: Gpu, logits: Tensor, slots: Tensor, padding_slot: int, gating: Gating) -> Routing:
    tokens, top_k, chosen = len(logits), gating.top_k, gating.top_k + bool(gating.shared)
    experts = logits.shape[1] - SHARED_LOGITS * (gating.shared == "gated")
    routing = Routing(
        logits.new_empty(tokens, chosen, dtype=torch.int32),
        logits.new_empty(tokens, chosen, dtype=torch.float32),
    )
    # Within one warp, the maximum of 32-bit integers is a single instruction.
    _route[(tokens,)](
        logits, gating.choice_bias, gating.scales, slots, *routing, padding_slot,
        logits.shape[1], experts, power_of_two(experts), top_k, power_of_two(chosen),
        gating.renormalize, gating.groups, gating.top_groups, gating.shared, num_warps=1, **gpu.pdl,
    )  # fmt: skip
    return routing


@triton.jit(do_not_specialize=["padding_slot"])
def _route(
    logits, choice_bias, scales, slots, experts, weights, padding_slot,
    LOGITS: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr,
    RANKS: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SHARED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    logits += token * LOGITS
    lanes, ranks = tl.arange(0, BLOCK), tl.arange(0, RANKS)
    is_padding = tl.load(slots + token) == padding_slot
    wait_for_inputs(PDL)

    scores = tl.load(logits + lanes, lanes < EXPERTS, -float("inf")).to(tl.float32)
    if choice_bias is not None:
        scores = tl.sigmoid(scores) + tl.load(choice_bias + lanes, lanes < EXPERTS, -float("inf"))
        if TOP_GROUPS < GROUPS:
            scores = _within_best_groups(scores, lanes, EXPERTS // GROUPS, GROUPS, TOP_GROUPS)

    # A key sorts as its score does and ends in its expert's number, inverted. So keys differ,
    # and even a row of NaN names experts that exist.
    bits = scores.to(tl.int32, bitcast=True)
    bits ^= (bits >> 31) & 0x7FFFFFFF
    if logits.dtype.element_ty == tl.float32 or choice_bias is not None:
        # Only a 16-bit logit leaves bits to spare.
        bits = bits.to(tl.int64) << 32
    lowest = tl.full([BLOCK], bits.dtype.get_int_min_value(), bits.dtype)
    keys = tl.where(lanes < EXPERTS, (bits | (BLOCK - 1)) - lanes, lowest)
    chosen = tl.zeros([RANKS], tl.int32)
    for rank in tl.static_range(TOP_K):
        best = tl.max(keys)
        keys = tl.where(keys == best, lowest, keys)
        chosen = tl.where(ranks == rank, ~best.to(tl.int32) & (BLOCK - 1), chosen)

    top = tl.load(logits + chosen, ranks < TOP_K, -float("inf")).to(tl.float32)
    if choice_bias is None:
        highest = tl.max(top)
        total = tl.sum(tl.exp((top if RENORMALIZE else scores) - highest))
        shares = tl.exp(top - highest) / total
    else:
        shares = tl.sigmoid(top)
        if RENORMALIZE:
            shares /= tl.sum(shares) + 1e-20
    if scales is not None:
        shares *= tl.load(scales + chosen)
    if SHARED is not None:
        last = tl.load(logits + LOGITS - 1).to(tl.float32)
        share = tl.sigmoid(last) if SHARED == "gated" else 1.0
        chosen = tl.where(ranks == TOP_K, EXPERTS, chosen)
        shares = tl.where(ranks == TOP_K, share, shares)
    CHOSEN: tl.constexpr = TOP_K if SHARED is None else TOP_K + 1
    tl.store(experts + token * CHOSEN + ranks, tl.where(is_padding, -1, chosen), ranks < CHOSEN)
    tl.store(weights + token * CHOSEN + ranks, shares, ranks < CHOSEN)


@triton.jit
def _within_best_groups(
    scores, lanes, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
):
    own = lanes // SIZE
    merits = tl.full(scores.shape, -float("inf"), tl.float32)
    for group in tl.static_range(GROUPS):
        members = tl.where(own == group, scores, -float("inf"))
        best, where = tl.max(members, axis=0, return_indices=True)
        second = tl.max(tl.where(lanes == where, -float("inf"), members))
        merits = tl.where(own == group, best + second, merits)
    kept = tl.full(scores.shape, -float("inf"), tl.float32)
    for _ in tl.static_range(TOP_GROUPS):
        wins = own == tl.argmax(merits, axis=0) // SIZE
        kept, merits = tl.where(wins, scores, kept), tl.where(wins, -float("inf"), merits)
    return kept


def group(gpu: Gpu, routing: Routing, experts: int, tokens_per_pass: int) -> Groups:
    chosen = routing.experts
    tokens, top_k = chosen.shape
    groups = Groups(chosen.new_empty(experts, tokens), chosen.new_empty(experts))
    _group[(experts,)](
        chosen, *groups, tokens, top_k, power_of_two(top_k), tokens_per_pass,
        num_warps=max(tokens_per_pass // 128, 4), **gpu.pdl,
    )  # fmt: skip
    return groups


@triton.jit(do_not_specialize=["tokens"])
def _group(
    experts, assignments, counts, tokens,
    TOP_K: tl.constexpr, RANKS: tl.constexpr, PASS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program reads every token's choices, and keeps those of its own expert."""
    expert = tl.program_id(0)
    ranks = tl.arange(0, RANKS)[None, :]
    wait_for_inputs(PDL)

    count = 0
    for start in range(0, tokens, PASS):
        token = start + tl.arange(0, PASS)[:, None]
        assignment = token * TOP_K + ranks
        chosen = tl.load(experts + assignment, (token < tokens) & (ranks < TOP_K), -1)
        found = tl.max(tl.where(chosen == expert, assignment, -1), axis=1)
        hits = (found >= 0).to(tl.int32)
        tl.store(assignments + expert * tokens + count + tl.cumsum(hits, 0) - 1, found, found >= 0)
        count += tl.sum(hits)
    tl.store(counts + expert, count)
