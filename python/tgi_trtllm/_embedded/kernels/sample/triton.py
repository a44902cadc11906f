"""Samples a token from each row of logits by Gumbel-max, without sorting it.

Top-k is a bisection for the k-th logit. Top-p is a check after the sample: if the winner lies
outside the nucleus, so does everything below it, and Gumbel-max runs again with the same noise
among the tokens above. Either way the winner is that of exactly the tokens that a sort keeps.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two
from tgi_trtllm._embedded.kernels.sample.reference import SamplerInput, SamplerOutput

_NEG_INF = tl.constexpr(float("-inf"))


def sample(gpu: Gpu, logits: Tensor, how: SamplerInput) -> SamplerOutput:
    rows, size = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int64)
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    normalizers = torch.empty_like(logprobs)
    block = min(power_of_two(size), 8192)
    _sample[(rows,)](
        logits, *how, tokens, logprobs, normalizers, logits.stride(0), size, block,
        num_warps=max(block // 512, 1),
    )  # fmt: skip
    return SamplerOutput(tokens, logprobs, normalizers)


@triton.jit(do_not_specialize_on_alignment=["filters", "seeds", "positions"])
def _sample(
    logits, filters, seeds, positions, tokens, logprobs, normalizers, stride,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    token, max_logit, normalizer = _greedy(logits, SIZE, BLOCK)

    temperature = tl.load(filters + 4 * row)
    if temperature > 0:
        top_k = tl.load(filters + 4 * row + 1).to(tl.int32)
        top_p, min_p = tl.load(filters + 4 * row + 2), tl.load(filters + 4 * row + 3)
        inverse_temperature = 1 / temperature
        floor = tl.full([], _NEG_INF, tl.float32)
        if top_k > 0:
            floor = _kth_largest(logits, top_k, max_logit, SIZE, BLOCK)
        nucleus = 0.0
        if top_p < 1:
            nucleus = top_p * _mass(
                logits, floor, _NEG_INF, max_logit, inverse_temperature, SIZE, BLOCK
            )
        if min_p > 0:
            floor = tl.maximum(
                floor, tl.minimum(max_logit + temperature * tl.log(min_p), max_logit)
            )

        seed, position = tl.load(seeds + row), tl.load(positions + row).to(tl.uint32)
        first = _mix(_mix(seed.to(tl.uint32)) + position)
        second = _mix(_mix((seed >> 32).to(tl.uint32) ^ first) + position)
        beaten = tl.full([], _NEG_INF, tl.float32)
        rejected = temperature > 0
        while rejected:
            token = _gumbel_max(
                logits, floor, beaten, max_logit, inverse_temperature, first, second, SIZE, BLOCK
            )
            rejected = top_p < 1
            if rejected:
                beaten = tl.load(logits + token).to(tl.float32)
                above = _mass(logits, floor, beaten, max_logit, inverse_temperature, SIZE, BLOCK)
                rejected = (above >= nucleus) & (above > 0)

    tl.store(tokens + row, token)
    tl.store(logprobs + row, tl.load(logits + token).to(tl.float32) - normalizer)
    tl.store(normalizers + row, normalizer)


@triton.jit
def _greedy(logits, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The first highest token, its logit and the log-sum-exp, in one pass."""
    OWN: tl.constexpr = min(BLOCK, 8)
    ids = tl.arange(0, BLOCK // OWN)[:, None] * OWN + tl.arange(0, OWN)[None, :]
    # It is finite, so that a stretch of -inf adds nothing.
    best = tl.full([BLOCK // OWN], -3.4028234e38, tl.float32)
    sums, best_starts = tl.zeros(best.shape, tl.float32), tl.zeros(best.shape, tl.int32)
    for start in tl.range(0, SIZE, BLOCK, loop_unroll_factor=4):
        x = tl.load(logits + start + ids, start + ids < SIZE, _NEG_INF).to(tl.float32)
        highest = tl.maximum(best, tl.max(x, axis=1))
        sums = sums * tl.exp(best - highest) + tl.sum(tl.exp(x - highest[:, None]), axis=1)
        best, best_starts = highest, tl.where(highest > best, start, best_starts)
    top = tl.max(best)
    ids += tl.multiple_of(tl.min(tl.where(best == top, best_starts, SIZE // BLOCK * BLOCK)), BLOCK)
    is_top = tl.load(logits + ids, ids < SIZE, _NEG_INF).to(tl.float32) == top
    return (
        tl.min(tl.where(is_top, ids, SIZE - 1)),
        top,
        top + tl.log(tl.sum(sums * tl.exp(best - top))),
    )


@triton.jit
def _load(logits, ids, floor, beaten, SIZE: tl.constexpr):
    """The logits that are at least `floor` and above `beaten`; -inf for the others."""
    x = tl.load(logits + ids, ids < SIZE, _NEG_INF).to(tl.float32)
    return tl.where((x < floor) | (x <= beaten), _NEG_INF, x)


@triton.jit
def _gumbel_max(
    logits, floor, beaten, max_logit, inverse_temperature, first, second,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    best = tl.full([BLOCK], _NEG_INF, tl.float32)
    best_ids = tl.zeros([BLOCK], tl.int32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = (_load(logits, ids, floor, beaten, SIZE) - max_logit) * inverse_temperature
        scores += _gumbel(ids, first, second)
        best_ids = tl.where(scores > best, ids, best_ids)
        best = tl.where(scores > best, scores, best)
    return tl.min(tl.where(best == tl.max(best), best_ids, SIZE - 1))


@triton.jit
def _mass(
    logits, floor, beaten, max_logit, inverse_temperature, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        x = _load(logits, start + tl.arange(0, BLOCK), floor, beaten, SIZE)
        sums += tl.exp((x - max_logit) * inverse_temperature)
    return tl.sum(sums)


@triton.jit
def _kth_largest(logits, k, max_logit, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Both bounds move to logits that occur, so they meet after a few passes."""
    low, high = tl.full([], _NEG_INF, tl.float32), max_logit
    while low < high:
        pivot = low / 2 + high / 2
        pivot = tl.where(pivot < high, pivot, low)
        counts = tl.zeros([BLOCK], tl.int32)
        next_above = tl.full([BLOCK], float("inf"), tl.float32)
        next_below = tl.full([BLOCK], _NEG_INF, tl.float32)
        for start in range(0, SIZE, BLOCK):
            x = _load(logits, start + tl.arange(0, BLOCK), _NEG_INF, _NEG_INF, SIZE)
            counts += (x > pivot).to(tl.int32)
            next_above = tl.where(x > pivot, tl.minimum(next_above, x), next_above)
            next_below = tl.where(x <= pivot, tl.maximum(next_below, x), next_below)
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(next_above), low)
        high = tl.where(count < k, tl.max(next_below), tl.where(count == k, low, high))
    return low


@triton.jit
def _mix(word):
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return word ^ (word >> 15)


@triton.jit
def _gumbel(ids, first, second):
    """The same noise as `noise.gumbel`."""
    bits = _mix(_mix(ids.to(tl.uint32) + first) ^ second)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.3283064365386963e-10, 0.99999994)
    # Winners come from the small values, where 1 - uniform would round their digits away.
    series = uniform * (1 + uniform * (0.5 + uniform / 3))
    return -tl.log(tl.where(uniform < 0.01, series, -tl.log(1 - uniform)))
