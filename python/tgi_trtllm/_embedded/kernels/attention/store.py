"""Query and key norms, RoPE, and the write to the paged cache, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels import operands
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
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
    _store[len(qkv), -(-(layer.heads + 2 * layer.kv_heads) // _HEADS_PER_PROGRAM)](
        qkv, entries, layer.rope, query_norm and query_norm.weight, key_norm and key_norm.weight,
        batch.positions, slot_mapping, entries.shape[2],
        query_norm.eps if query_norm else 0.0, key_scale, value_scale,
        layer.heads, layer.kv_heads, layer.head_dim // 2, power_of_two(layer.head_dim // 2),
        _HEADS_PER_PROGRAM, **gpu.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["slot_mapping"])
def _store(
    qkv, cache, rope, query_weight, key_weight, positions, slot_mapping, capacity,
    eps, key_scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, HALF_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    lane = tl.arange(0, HALF_BLOCK)[None, :]
    in_head = lane < HALF
    inside = (head < HEADS + 2 * KV_HEADS) & in_head
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    dtype = qkv.dtype.element_ty
    location = tl.load(slot_mapping + token)
    if rope is not None:
        angles = rope + tl.load(positions + token) * 2 * HALF + lane
        cos, sin = tl.load(angles, in_head), tl.load(angles + HALF, in_head)
    wait_for_inputs(PDL)

    sources = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + lane
    low = tl.load(sources, inside, 0.0).to(tl.float32)
    high = tl.load(sources + HALF, inside, 0.0).to(tl.float32)
    if query_weight is not None:
        size = tl.rsqrt(tl.sum(low * low + high * high, axis=1)[:, None] / (2 * HALF) + eps)
        low *= tl.where(
            is_value, 1.0, size * _norm_weight(query_weight, key_weight, is_query, lane, in_head)
        )
        high *= tl.where(
            is_value,
            1.0,
            size * _norm_weight(query_weight, key_weight, is_query, HALF + lane, in_head),
        )
    if rope is not None:
        low, high = (
            tl.where(is_value, low, low * cos - high * sin),
            tl.where(is_value, high, high * cos + low * sin),
        )

    low, high = low.to(dtype), high.to(dtype)
    targets = cache + ((head - HEADS).to(tl.int64) * capacity + location) * 2 * HALF + lane
    if cache.dtype.element_ty == dtype:
        tl.store(targets, low, inside & ~is_query)
        tl.store(targets + HALF, high, inside & ~is_query)
    else:
        shrink = 1 / tl.where(is_value, value_scale, key_scale)
        low = tl.where(is_query, low, _store_fp8(targets, low, shrink, inside & ~is_query))
        high = tl.where(
            is_query, high, _store_fp8(targets + HALF, high, shrink, inside & ~is_query)
        )
    tl.store(sources, low, inside)
    tl.store(sources + HALF, high, inside)


@triton.jit
def _norm_weight(query_weight, key_weight, is_query, lane, inside):
    weight = tl.where(
        is_query, tl.load(query_weight + lane, inside), tl.load(key_weight + lane, inside)
    )
    return weight.to(tl.float32)


@triton.jit
def _store_fp8(targets, x, shrink, inside):
    rounded = tl.clamp(x.to(tl.float32) * shrink, -_FP8_MAX, _FP8_MAX).to(targets.dtype.element_ty)
    tl.store(targets, rounded, inside)
    return rounded.to(tl.float32).to(x.dtype)
