"""The step that both attention kernels repeat: take in some keys and values, softmax as you go."""

import triton
import triton.language as tl

from tgi_trtllm._embedded.cache import specs

PAGE = tl.constexpr(specs.PAGE)
LOG2_E = tl.constexpr(1.4426950408889634)
UNSEEN = tl.constexpr(-1e30)
"""The peak of a row that has seen no key. It is finite, so that differences from it are."""


@triton.jit
def absorb(
    output, total, peak, queries, keys, values, visible, scale,
    SOFTCAP: tl.constexpr,
):  # fmt: skip
    """`output` and `total` are sums weighted by `2 ** (score - peak)`. `visible` may be None."""
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if SOFTCAP > 0:
        scores = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1
        factor = SOFTCAP * LOG2_E
    else:
        factor = scale * LOG2_E
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * factor)
    weights = tl.exp2(scores * factor - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    total = total * fade + tl.sum(weights, axis=1)
    output = tl.dot(
        weights.to(values.dtype), values, output * fade[:, None], input_precision="ieee"
    )
    return output, total, new_peak


@triton.jit
def sees(query_positions, key_positions, WINDOW: tl.constexpr):
    distance = query_positions[:, None] - key_positions[None, :]
    if WINDOW > 0:
        return (distance >= 0) & (distance < WINDOW)
    else:
        return distance >= 0


@triton.jit
def load_cached(keys, values, pages, positions, end, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr):
    """One head's keys and values at these positions; zeros from `end` on."""
    wanted = positions < end
    location = tl.load(pages + positions // PAGE, wanted, 0) * PAGE + positions % PAGE
    lane = tl.arange(0, SIZE_BLOCK)[None, :]
    offsets = location.to(tl.int64)[:, None] * SIZE + lane
    inside = wanted[:, None] & (lane < SIZE)
    return tl.load(keys + offsets, inside, 0.0), tl.load(values + offsets, inside, 0.0)
