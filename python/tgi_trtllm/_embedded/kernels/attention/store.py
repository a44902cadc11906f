"""Query and key norms, RoPE, and the write to the paged cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from tgi_trtllm._embedded.kernels import operands
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch, rows_between_heads
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs

_FP8_MAX = tl.constexpr(operands.FP8_MAX)
_HEADS_PER_PROGRAM = 16


def store_kv(gpu: Gpu, qkv: Tensor, layer: AttentionParams, batch: Batch) -> None:
    """Leaves keys and values in `qkv` exactly as the cache has them, scaled and rounded, so that
    attention may read them from either place."""
    entries, _, slot_mapping = batch.layer_cache(layer.layer)
    key_scale, value_scale = layer.cache_scales(entries)
    query_norm, key_norm = layer.query_norm, layer.key_norm
    heads = layer.heads + 2 * layer.new_kv_heads
    rope, rope_rows, shifts = batch.rotation(layer.rope, layer.rope_axes)
    _store[len(qkv), -(-heads // _HEADS_PER_PROGRAM)](
        qkv, entries, rope, rope_rows, shifts, None if shifts is None else batch.slots,
        layer.query_scales, query_norm and query_norm.weight, key_norm and key_norm.weight,
        batch.positions, slot_mapping, rows_between_heads(entries),
        query_norm.eps if query_norm else 0.0, key_scale, value_scale,
        layer.heads, layer.new_kv_heads, layer.query_step, layer.head_dim // 2,
        power_of_two(layer.head_dim // 2), _HEADS_PER_PROGRAM, *layer.rope_pairs, layer.value_norm,
        layer.rounded_from, **gpu.pdl,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["capacity"], do_not_specialize_on_alignment=["slots", "slot_mapping"]
)
def _store(
    qkv, cache, rope, rope_rows, shifts, slots, query_scales, query_weight, key_weight, positions,
    slot_mapping, capacity, eps, key_scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, QUERY_STEP: tl.constexpr, HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr, PAIRS: tl.constexpr, SPAN: tl.constexpr,
    VALUE_NORM: tl.constexpr, ROUNDED_FROM: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # Before it waits, attention reads only the batch's layout. So it may start at once.
    if PDL:
        gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    lane = tl.arange(0, HALF_BLOCK)[None, :]
    in_head = lane < HALF
    inside = (head < HEADS + 2 * KV_HEADS) & in_head
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    dtype = qkv.dtype.element_ty
    location, position = tl.load(slot_mapping + token), tl.load(positions + token)
    # Each lane has a pair of channels. Those that RoPE leaves alone are paired too.
    low_lane, high_lane = lane, lane + HALF
    if SPAN < HALF:
        low_lane = lane + tl.where(lane < SPAN, 0, SPAN)
        high_lane = lane + tl.where(lane < SPAN, SPAN, HALF)
    if rope is not None:
        row = tl.load(rope_rows + token)
        if shifts is not None:
            row += tl.load(shifts + tl.load(slots + token))
        angles = rope + row * 2 * PAIRS + lane
        cos, sin = tl.load(angles, lane < PAIRS, 1.0), tl.load(angles + PAIRS, lane < PAIRS, 0.0)
    if query_weight is not None:
        low_weight = _norm_weight(query_weight, key_weight, is_query, low_lane, in_head)
        high_weight = _norm_weight(query_weight, key_weight, is_query, high_lane, in_head)
    wait_for_inputs(PDL)

    place = head + tl.minimum(head, HEADS) * (QUERY_STEP - 1)
    sources = qkv + (token * (HEADS * QUERY_STEP + 2 * KV_HEADS) + place) * 2 * HALF
    low = tl.load(sources + low_lane, inside, 0.0).to(tl.float32)
    high = tl.load(sources + high_lane, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        size = tl.rsqrt(tl.sum(low * low + high * high, axis=1)[:, None] / (2 * HALF) + eps)
        for_values = size if VALUE_NORM else 1.0
        low *= tl.where(is_value, for_values, size * low_weight)
        high *= tl.where(is_value, for_values, size * high_weight)
    if rope is not None:
        low, high = (
            tl.where(is_value, low, low * cos - high * sin),
            tl.where(is_value, high, high * cos + low * sin),
        )
    if query_scales is not None:
        scale = tl.where(is_query, tl.load(query_scales + position), 1.0)
        low, high = low * scale, high * scale

    low, high, is_cached = low.to(dtype), high.to(dtype), inside & ~is_query
    targets = cache + ((head - HEADS).to(tl.int64) * capacity + location) * 2 * HALF
    if cache.dtype.element_ty == dtype:
        tl.store(targets + low_lane, low, is_cached)
        tl.store(targets + high_lane, high, is_cached)
    else:
        if position >= ROUNDED_FROM:
            reach = tl.maximum(tl.abs(low.to(tl.float32)), tl.abs(high.to(tl.float32)))
            largest = tl.maximum(tl.max(reach, axis=1)[:, None], 2.0**-60).to(
                tl.int32, bitcast=True
            )
            unit = (largest & 0x7F800000).to(tl.float32, bitcast=True) / 128
            low = tl.where(is_query, _rounded(low, unit, cache), low)
            high = tl.where(is_query, _rounded(high, unit, cache), high)
        shrink = 1 / tl.where(is_value, value_scale, key_scale)
        low = tl.where(is_query, low, store_fp8(targets + low_lane, low, shrink, is_cached))
        high = tl.where(is_query, high, store_fp8(targets + high_lane, high, shrink, is_cached))
    tl.store(sources + low_lane, low, inside)
    tl.store(sources + high_lane, high, inside)


@triton.jit
def _norm_weight(query_weight, key_weight, is_query, lane, inside):
    weight = tl.load(query_weight + lane, inside)
    if key_weight is not None:
        weight = tl.where(is_query, weight, tl.load(key_weight + lane, inside))
    return weight.to(tl.float32)


@triton.jit
def _rounded(x, unit, cache):
    codes = (x.to(tl.float32) / unit).to(cache.dtype.element_ty)
    return (codes.to(tl.float32) * unit).to(x.dtype)


@triton.jit
def store_fp8(targets, x, shrink, inside):
    rounded = tl.clamp(x.to(tl.float32) * shrink, -_FP8_MAX, _FP8_MAX).to(targets.dtype.element_ty)
    tl.store(targets, rounded, inside)
    return rounded.to(tl.float32).to(x.dtype)
