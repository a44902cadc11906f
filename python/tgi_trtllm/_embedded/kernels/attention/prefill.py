"""Attention for long prompt chunks: earlier tokens from the paged cache, the chunk's own straight
from the projection, where they are contiguous and already wide."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.online_softmax import UNSEEN, absorb, load_cached, sees
from tgi_trtllm._embedded.kernels.launch import Gpu, await_inputs, power_of_two
from tgi_trtllm._embedded.kernels.operands import BLOCK_ROWS, Attention, Batch


def _tiling(gpu: Gpu, row_bytes: int) -> tuple[int, int, int, int]:
    """Queries for each program, keys for each pass, warps and stages. Measured on Hopper GPUs."""
    if row_bytes > 256:
        return 32, 32, 4, 1
    return (128, 128, 8, 3) if gpu.is_hopper and gpu.roomy else (64, 32, 4, 2)


def attend_blocks(
    gpu: Gpu, qkv: Tensor, layer: Attention, batch: Batch, blocks: Tensor, output: Tensor
) -> None:
    size_block = max(power_of_two(layer.head_size), 16)
    queries, keys, warps, stages = _tiling(gpu, size_block * qkv.itemsize)
    key_scale, value_scale = layer.cache_scales
    _attend[layer.heads * (BLOCK_ROWS // queries), len(blocks)](
        qkv, layer.cache, output, batch.table, blocks, batch.slots, batch.positions,
        layer.cache.shape[2], batch.table.shape[1], layer.scale * key_scale, value_scale,
        layer.heads, layer.kv_heads, layer.head_size, size_block, queries, keys,
        layer.window, layer.softcap, num_warps=warps, num_stages=stages, **gpu.chaining,
    )  # fmt: skip


@triton.jit(do_not_specialize=["capacity", "table_width"])
def _attend(
    qkv, cache, outputs, table, blocks, slots, positions, capacity, table_width, scale, value_scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr, PASS: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    head = tl.program_id(0) % HEADS
    kv_head = head // (HEADS // KV_HEADS)
    block = blocks + 3 * tl.program_id(1)
    first_row, length = tl.load(block), tl.load(block + 1).to(tl.int32)
    offset = tl.load(block + 2).to(tl.int32) + tl.program_id(0) // HEADS * QUERIES
    cached = tl.load(positions + first_row).to(tl.int32)
    pages = table + tl.load(slots + first_row) * table_width
    await_inputs(CHAINED)
    if offset >= length:
        return

    chunk = qkv + first_row * STRIDE
    token, lane = offset + tl.arange(0, QUERIES), tl.arange(0, SIZE_BLOCK)[None, :]
    inside = (token < length)[:, None] & (lane < SIZE)
    queries = tl.load(chunk + token[:, None] * STRIDE + head * SIZE + lane, inside, 0.0)
    output = tl.zeros([QUERIES, SIZE_BLOCK], tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    peak = tl.full([QUERIES], UNSEEN, tl.float32)

    oldest = 0
    if WINDOW > 0:
        oldest = tl.maximum(cached + offset + 1 - WINDOW, 0)
    keys = cache + kv_head.to(tl.int64) * capacity * SIZE
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * capacity * SIZE
    for first_key in range(oldest // PASS * PASS, cached, PASS):
        key_positions = first_key + tl.arange(0, PASS)
        k, v = load_cached(keys, values, pages, key_positions, cached, SIZE, SIZE_BLOCK)
        visible = (key_positions < cached)[None, :]
        if WINDOW > 0:
            visible &= sees(cached + token, key_positions, WINDOW)
        output, total, peak = absorb(
            output, total, peak, queries, k.to(queries.dtype), v.to(queries.dtype), visible, scale,
            SOFTCAP,
        )  # fmt: skip

    own = chunk + (HEADS + kv_head) * SIZE + tl.arange(0, PASS)[:, None] * STRIDE + lane
    masked_from = offset // PASS * PASS
    if WINDOW > 0:
        masked_from = tl.maximum(oldest - cached, 0) // PASS * PASS
    else:
        # Every query of the block sees these keys, so they need no mask.
        for first_key in range(0, masked_from, PASS):
            k = tl.load(own + first_key * STRIDE, lane < SIZE, 0.0)
            v = tl.load(own + first_key * STRIDE + KV_HEADS * SIZE, lane < SIZE, 0.0)
            output, total, peak = absorb(output, total, peak, queries, k, v, None, scale, SOFTCAP)
    for first_key in range(masked_from, tl.minimum(offset + QUERIES, length), PASS):
        key_tokens = first_key + tl.arange(0, PASS)
        exists = (key_tokens < length)[:, None] & (lane < SIZE)
        k = tl.load(own + first_key * STRIDE, exists, 0.0)
        v = tl.load(own + first_key * STRIDE + KV_HEADS * SIZE, exists, 0.0)
        causal = sees(token, key_tokens, WINDOW)
        output, total, peak = absorb(output, total, peak, queries, k, v, causal, scale, SOFTCAP)

    output *= (value_scale / total)[:, None]
    targets = outputs + ((first_row + token[:, None]) * HEADS + head) * SIZE + lane
    tl.store(targets, output.to(outputs.dtype.element_ty), inside)
