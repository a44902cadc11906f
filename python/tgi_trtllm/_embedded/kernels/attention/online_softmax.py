"""The online softmax, as in FlashAttention, and the loads that both attention kernels share."""

import triton
import triton.language as tl

from tgi_trtllm._embedded.cache import specs

PAGE_SIZE = tl.constexpr(specs.PAGE_SIZE)
LOG2_E = tl.constexpr(1.4426950408889634)
NEG_INF = tl.constexpr(-1e30)
"""The running max of a row that has seen no key. It is finite, so that differences from it are."""


@triton.jit
def start_softmax(sinks, heads, counts_sinks):
    """`total` and `running_max` before the first key, for rows with these heads."""
    total = tl.zeros(heads.shape, tl.float32)
    running_max = tl.full(heads.shape, NEG_INF, tl.float32)
    if sinks is not None:
        total = tl.where(counts_sinks, 1.0, total)
        running_max = tl.where(counts_sinks, tl.load(sinks + heads) * LOG2_E, running_max)
    return total, running_max


@triton.jit
def online_softmax_step(
    output, total, running_max, queries, keys, values, visible, scale,
    SOFTCAP: tl.constexpr,
):  # fmt: skip
    """`output` and `total` are sums weighted by `2 ** (score - running_max)`.

    `visible` is a mask, or None for all keys.
    """
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if SOFTCAP > 0:
        scores = 2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1
        factor = SOFTCAP * LOG2_E
    else:
        factor = scale * LOG2_E
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))
    new_max = tl.maximum(running_max, tl.max(scores, axis=1) * factor)
    weights = tl.exp2(scores * factor - new_max[:, None])
    rescale = tl.exp2(running_max - new_max)
    total = total * rescale + tl.sum(weights, axis=1)
    output = tl.dot(
        weights.to(values.dtype), values, output * rescale[:, None], input_precision="ieee"
    )
    return output, total, new_max


@triton.jit
def causal_mask(query_positions, newest, key_positions, WINDOW: tl.constexpr):
    """Each query sees up to its `newest` key: itself, or the end of its image."""
    visible = key_positions[None, :] <= newest[:, None]
    if WINDOW > 0:
        visible &= query_positions[:, None] - key_positions[None, :] < WINDOW
    return visible


@triton.jit
def load_cached(
    keys, values, pages, positions, oldest, end,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """One head's keys and values at these positions; zeros outside `oldest` to `end`."""
    wanted = positions < end
    if WINDOW > 0:
        # A page behind the window has been freed. Masking its scores would not hide a NaN in it.
        wanted &= positions >= oldest
    location = (
        tl.load(pages + positions // PAGE_SIZE, wanted, 0) * PAGE_SIZE + positions % PAGE_SIZE
    )
    lane = tl.arange(0, BLOCK_D)[None, :]
    offsets = location.to(tl.int64)[:, None] * HEAD_DIM + lane
    inside = wanted[:, None] & (lane < HEAD_DIM)
    return tl.load(keys + offsets, inside, 0.0), tl.load(values + offsets, inside, 0.0)
