"""Paged attention for a few new tokens of each sequence: decoding, drafts and short chunks.

A program reads one key-value head once for all the query heads and tokens of its tile. When there
are too few tiles to fill the GPU, several programs split each context and their results are merged.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.online_softmax import (
    NEG_INF,
    causal_mask,
    load_cached,
    online_softmax_step,
    start_softmax,
)
from tgi_trtllm._embedded.kernels.attention.params import MAX_KV_SPLITS, AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch, rows_between_heads
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs

_FEW_SPLITS = 4


def _tiling(gpu: Gpu, head_bytes: int, splits: int) -> tuple[int, int, int]:
    """Keys for each pass, warps and pipeline stages, as measured on Hopper GPUs."""
    if head_bytes > 512 and not gpu.large_shared_memory:
        return 16, 4, 1
    if head_bytes > 256 or not gpu.large_shared_memory:
        return 32, 4, 2
    return (64, 4, 2) if splits > _FEW_SPLITS else (32, 1, 2)


def decode_attention(
    gpu: Gpu, qkv: Tensor, layer: AttentionParams, batch: Batch, output: Tensor
) -> None:
    tokens, splits, size = batch.decode_tiled_tokens, batch.kv_splits, layer.head_dim
    entries, block_table, _ = batch.layer_cache(layer.layer)
    size_block = max(power_of_two(size), 16)
    parts = output if splits == 1 else output.new_empty(tokens, layer.heads, splits, size)
    weights = output.new_empty(tokens, layer.heads, splits, dtype=torch.float32)
    key_scale, value_scale = layer.cache_scales(entries)
    keys_per_pass, warps, stages = _tiling(gpu, size * entries.itemsize, splits)
    _attend[len(batch.decode_tiles) * layer.kv_heads, splits](
        qkv, entries, layer.sinks, parts, weights, block_table, batch.decode_tiles, batch.slots,
        batch.positions, batch.split_size, rows_between_heads(entries), block_table.shape[1],
        layer.scale * key_scale, value_scale, layer.heads, layer.kv_heads, qkv.shape[1] // size,
        layer.query_step, size, size_block, layer.decode_tile_queries, keys_per_pass,
        layer.window or 0, layer.softcap,
        num_warps=warps, num_stages=stages, **gpu.pdl,
    )  # fmt: skip
    if splits > 1:
        merge_splits(gpu, parts, weights, output)


def merge_splits(gpu: Gpu, parts: Tensor, weights: Tensor, output: Tensor) -> None:
    """`weights` has the base-2 logarithm of each part's softmax denominator."""
    tokens, heads, splits, size = parts.shape
    split_block, warps = (_FEW_SPLITS, 1) if splits <= _FEW_SPLITS else (MAX_KV_SPLITS, 4)
    _merge[(tokens * heads,)](
        parts, weights, output, splits, size, max(power_of_two(size), 16), split_block,
        num_warps=warps, **gpu.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize=["capacity", "block_table_stride"])
def _attend(
    qkv, cache, sinks, parts, weights, block_table, tiles, slots, positions, split_size, capacity,
    block_table_stride, scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, QKV_HEADS: tl.constexpr, QUERY_STEP: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    GROUP: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    first_token, count = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1).to(tl.int32)
    first_position = tl.load(positions + first_token).to(tl.int32)
    pages = block_table + tl.load(slots + first_token) * block_table_stride

    oldest, start, end = 0, 0, tl.where(count > 0, first_position + count, 0)
    if WINDOW > 0:
        oldest = tl.maximum(first_position + 1 - WINDOW, 0)
        start = oldest // BLOCK_N * BLOCK_N
    share = tl.maximum(tl.load(split_size).to(tl.int32), tl.cdiv(end - start, splits))
    share = tl.cdiv(share, BLOCK_N) * BLOCK_N
    start += split * share
    end = tl.minimum(end, start + share)

    token, head = tl.arange(0, BLOCK_M) // GROUP, kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP
    lane = tl.arange(0, BLOCK_D)[None, :]
    inside = (token < count)[:, None] & (lane < HEAD_DIM)
    result = ((first_token + token) * HEADS + head) * splits + split
    keys = cache + kv_head.to(tl.int64) * capacity * HEAD_DIM
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * capacity * HEAD_DIM
    wait_for_inputs(PDL)

    if start >= end:
        tl.store(weights + result, tl.full([BLOCK_M], NEG_INF, tl.float32), token < count)
        return
    query_heads = (first_token + token) * QKV_HEADS + head * QUERY_STEP
    sources = qkv + query_heads[:, None] * HEAD_DIM + lane
    queries = tl.load(sources, inside, 0.0)
    if cache.dtype.element_ty != qkv.dtype.element_ty:
        # The GPU upcasts FP8 to float16 in one instruction, but not to bfloat16.
        queries = queries.to(tl.float16)

    output = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    total, running_max = start_softmax(sinks, head, split == 0)
    for first_key in range(start, end, BLOCK_N):
        key_positions = first_key + tl.arange(0, BLOCK_N)
        k, v = load_cached(
            keys, values, pages, key_positions, oldest, end, HEAD_DIM, BLOCK_D, WINDOW
        )
        own = first_position + token
        visible = causal_mask(own, own, key_positions, WINDOW)
        output, total, running_max = online_softmax_step(
            output, total, running_max, queries, k.to(queries.dtype), v.to(queries.dtype),
            visible, scale, SOFTCAP,
        )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)
    output *= (value_scale / total)[:, None]
    if QUERY_STEP == 2:
        output *= tl.sigmoid(tl.load(sources + HEAD_DIM, inside, 0.0).to(tl.float32))
    tl.store(parts + result[:, None] * HEAD_DIM + lane, output.to(parts.dtype.element_ty), inside)
    tl.store(weights + result, running_max + tl.log2(total), token < count)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, weights, output, splits,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, SPLIT_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    split, lane = tl.arange(0, SPLIT_BLOCK)[:, None], tl.arange(0, BLOCK_D)[None, :]
    part = head * splits + split
    wait_for_inputs(PDL)
    weight = tl.load(weights + part, split < splits, NEG_INF)
    x = tl.load(parts + part * HEAD_DIM + lane, (split < splits) & (lane < HEAD_DIM), 0.0).to(
        tl.float32
    )
    # A split that had no keys wrote no part.
    x = tl.where(weight == NEG_INF, 0.0, x)
    weight = tl.exp2(weight - tl.max(weight))
    merged = tl.sum(x * weight, axis=0, keep_dims=True) / tl.sum(weight)
    tl.store(output + head * HEAD_DIM + lane, merged.to(output.dtype.element_ty), lane < HEAD_DIM)
