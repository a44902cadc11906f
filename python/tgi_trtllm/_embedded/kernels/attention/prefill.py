"""Prefill attention for long chunks: earlier tokens come from the paged cache, and the chunk's own
straight from the QKV projection, where they are contiguous and not in FP8."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.online_softmax import (
    causal_mask,
    load_cached,
    online_softmax_step,
    start_softmax,
)
from tgi_trtllm._embedded.kernels.attention.params import PREFILL_TILE, AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch, rows_between_heads
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs


def _tiling(gpu: Gpu, head_bytes: int) -> tuple[int, int, int, int]:
    """Queries for each program, keys for each pass, warps and stages. Measured on Hopper GPUs."""
    if head_bytes > 512:
        return (32, 32, 8, 1) if gpu.large_shared_memory else (16, 16, 4, 1)
    if head_bytes > 256:
        return 32, 32, 4, 1
    return (128, 128, 8, 3) if gpu.is_hopper and gpu.large_shared_memory else (64, 32, 4, 2)


def prefill_attention(
    gpu: Gpu, qkv: Tensor, layer: AttentionParams, batch: Batch, tiles: Tensor, output: Tensor
) -> None:
    size_block = max(power_of_two(layer.head_dim), 16)
    queries, keys, warps, stages = _tiling(gpu, size_block * qkv.itemsize)
    entries, block_table, _ = batch.layer_cache(layer.layer)
    key_scale, value_scale = layer.cache_scales(entries)
    _attend[layer.heads * (PREFILL_TILE // queries), len(tiles)](
        qkv, entries, layer.sinks, output, block_table, tiles, batch.slots, batch.positions,
        batch.ahead if layer.bidirectional else None,
        rows_between_heads(entries), block_table.shape[1], layer.scale * key_scale, value_scale,
        layer.heads, layer.kv_heads, qkv.shape[1], layer.query_step, layer.stores, layer.head_dim,
        size_block, queries, keys, layer.window or 0, layer.softcap,
        num_warps=warps, num_stages=stages, **gpu.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize=["capacity", "block_table_stride"])
def _attend(
    qkv, cache, sinks, outputs, block_table, tiles, slots, positions, ahead, capacity,
    block_table_stride, scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, STRIDE: tl.constexpr, QUERY_STEP: tl.constexpr,
    STORES: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0) % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    tile = tiles + 3 * tl.program_id(1)
    first_token, length = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    offset = tl.load(tile + 2).to(tl.int32) + tl.program_id(0) // HEADS * BLOCK_M
    cached = tl.load(positions + first_token).to(tl.int32)
    pages = block_table + tl.load(slots + first_token) * block_table_stride
    wait_for_inputs(PDL)
    if offset >= length:
        return

    chunk = qkv + first_token * STRIDE
    token, lane = offset + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    inside = (token < length)[:, None] & (lane < HEAD_DIM)
    sources = chunk + token[:, None] * STRIDE + head * QUERY_STEP * HEAD_DIM + lane
    queries = tl.load(sources, inside, 0.0)
    output = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    total, running_max = start_softmax(sinks, tl.full([BLOCK_M], head, tl.int32), True)

    oldest, tile_end = 0, tl.minimum(offset + BLOCK_M, length)
    newest = token
    if ahead is not None:
        newest += tl.load(ahead + first_token + token, token < length, 0)
        tile_end = tl.minimum(tl.max(newest) + 1, length)
    end = cached if STORES else cached + tile_end
    if WINDOW > 0:
        oldest = tl.maximum(cached + offset + 1 - WINDOW, 0)
    keys = cache + kv_head.to(tl.int64) * capacity * HEAD_DIM
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * capacity * HEAD_DIM
    for first_key in range(oldest // BLOCK_N * BLOCK_N, end, BLOCK_N):
        key_positions = first_key + tl.arange(0, BLOCK_N)
        k, v = load_cached(
            keys, values, pages, key_positions, oldest, end, HEAD_DIM, BLOCK_D, WINDOW
        )
        visible = (key_positions < end)[None, :]
        if WINDOW > 0 or not STORES:
            visible &= causal_mask(cached + token, cached + newest, key_positions, WINDOW)
        output, total, running_max = online_softmax_step(
            output, total, running_max, queries, k.to(queries.dtype), v.to(queries.dtype),
            visible, scale, SOFTCAP,
        )  # fmt: skip

    if STORES:
        first_own = (HEADS * QUERY_STEP + kv_head) * HEAD_DIM
        own = chunk + first_own + tl.arange(0, BLOCK_N)[:, None] * STRIDE + lane
        masked_from = offset // BLOCK_N * BLOCK_N
        if WINDOW > 0:
            masked_from = tl.maximum(oldest - cached, 0) // BLOCK_N * BLOCK_N
        else:
            # Every query of the tile sees these keys, so they need no mask.
            for first_key in range(0, masked_from, BLOCK_N):
                k = tl.load(own + first_key * STRIDE, lane < HEAD_DIM, 0.0)
                v = tl.load(own + first_key * STRIDE + KV_HEADS * HEAD_DIM, lane < HEAD_DIM, 0.0)
                output, total, running_max = online_softmax_step(
                    output, total, running_max, queries, k, v, None, scale, SOFTCAP
                )
        for first_key in range(masked_from, tile_end, BLOCK_N):
            key_tokens = first_key + tl.arange(0, BLOCK_N)
            exists = (key_tokens < length)[:, None] & (lane < HEAD_DIM)
            k = tl.load(own + first_key * STRIDE, exists, 0.0)
            v = tl.load(own + first_key * STRIDE + KV_HEADS * HEAD_DIM, exists, 0.0)
            seen = causal_mask(token, newest, key_tokens, WINDOW)
            output, total, running_max = online_softmax_step(
                output, total, running_max, queries, k, v, seen, scale, SOFTCAP
            )

    output *= (value_scale / total)[:, None]
    if QUERY_STEP == 2:
        output *= tl.sigmoid(tl.load(sources + HEAD_DIM, inside, 0.0).to(tl.float32))
    targets = outputs + ((first_token + token[:, None]) * HEADS + head) * HEAD_DIM + lane
    tl.store(targets, output.to(outputs.dtype.element_ty), inside)
