"""MLA on the GPU. Every head of every token in a tile is a row of one matmul with the latents."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention import wide
from tgi_trtllm._embedded.kernels.attention.decode import merge_splits
from tgi_trtllm._embedded.kernels.attention.online_softmax import LOG2_E, NEG_INF, PAGE_SIZE
from tgi_trtllm._embedded.kernels.attention.params import PREFILL_TILE
from tgi_trtllm._embedded.kernels.attention.store import store_fp8
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs
from tgi_trtllm._embedded.kernels.mla.params import MlaParams


def store_latent(
    gpu: Gpu, queries: Tensor, entries: Tensor, layer: MlaParams, batch: Batch
) -> None:
    cache, _, slot_mapping = batch.layer_cache(layer.layer)
    norm, pairs = layer.key_norm, layer.rotated_dim // 2
    _store[(len(entries),)](
        queries, entries, cache, layer.rope, norm and norm.weight, batch.positions, slot_mapping,
        norm.eps if norm else 0.0, layer.heads, power_of_two(layer.heads), queries.shape[2],
        layer.latent_dim, power_of_two(layer.latent_dim), pairs, power_of_two(pairs),
        layer.interleaved, **gpu.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["slot_mapping"])
def _store(
    queries, entries, cache, rope, norm_weight, positions, slot_mapping, eps,
    HEADS: tl.constexpr, HEAD_BLOCK: tl.constexpr, QUERY_DIM: tl.constexpr, LATENT: tl.constexpr,
    LATENT_BLOCK: tl.constexpr, PAIRS: tl.constexpr, PAIR_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    pair, head = tl.arange(0, PAIR_BLOCK)[None, :], tl.arange(0, HEAD_BLOCK)[:, None]
    is_pair = pair < PAIRS
    angles = rope + tl.load(positions + token) * 2 * PAIRS + pair
    cos, sin = tl.load(angles, is_pair), tl.load(angles + PAIRS, is_pair)
    source = entries + token * (LATENT + 2 * PAIRS)
    target = cache + tl.load(slot_mapping + token) * (LATENT + 2 * PAIRS)
    own = queries + (token * HEADS + head + 1) * QUERY_DIM - 2 * PAIRS
    lane, channel = tl.arange(0, LATENT_BLOCK), tl.arange(0, 2 * PAIR_BLOCK)[None, :]
    is_rotated = channel < 2 * PAIRS
    if not INTERLEAVED:
        channel = channel // 2 + channel % 2 * PAIRS
    weight = tl.load(norm_weight + lane, lane < LATENT, 0.0).to(tl.float32)
    wait_for_inputs(PDL)

    # The loads come before the first store, so that they are in flight together.
    query = tl.load(own + channel, (head < HEADS) & is_rotated, 0.0)
    key = tl.load(source + LATENT + channel, is_rotated, 0.0)
    x = tl.load(source + lane, lane < LATENT, 0.0).to(tl.float32)
    tl.store(own + channel, _rotated(query, cos, sin), (head < HEADS) & is_rotated)
    _write(target + LATENT + channel, _rotated(key, cos, sin), is_rotated)
    x *= tl.rsqrt(tl.sum(x * x) / LATENT + eps)
    _write(target + lane, (x * weight).to(entries.dtype.element_ty), lane < LATENT)


@triton.jit
def _rotated(x, cos, sin):
    """A pair's channels are neighbours in `x`."""
    low, high = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    return tl.interleave(low * cos - high * sin, high * cos + low * sin).to(x.dtype)


@triton.jit
def _write(targets, x, inside):
    if targets.dtype.element_ty == x.dtype:
        tl.store(targets, x, inside)
    else:
        store_fp8(targets, x, 1.0, inside)


def attend_latent(
    gpu: Gpu, absorbed: Tensor, queries: Tensor, layer: MlaParams, batch: Batch
) -> Tensor:
    # The CUDA kernel copies the queries 16 bytes at a time.
    if wide.suits(gpu, layer, batch, layer.rotated_dim) and queries.shape[2] % 8 == 0:
        rotated = queries[..., -layer.rotated_dim :]
        return wide.attend(gpu, absorbed.transpose(0, 1), rotated, layer, batch)
    heads, tokens, size = absorbed.shape
    cache, block_table, _ = batch.layer_cache(layer.layer)
    output = absorbed.new_empty(tokens, heads, size)
    wide_tiles = gpu.large_shared_memory and absorbed.itemsize == 2
    keys_per_pass, stages = (32, 2) if wide_tiles else (16, 1)

    def launch(tiles: Tensor, tile_tokens: int, parts: Tensor, weights: Tensor | None) -> None:
        rows = min(max(power_of_two(tile_tokens * heads), 16), 64 if wide_tiles else 16)
        splits = 1 if weights is None else weights.shape[2]
        _attend[-(-tile_tokens * heads // rows), len(tiles), splits](
            absorbed, queries, cache, parts, weights, block_table, tiles, batch.slots,
            batch.positions, batch.split_size, tokens, block_table.shape[1], layer.scale,
            heads, queries.shape[2], size, max(power_of_two(size), 16), layer.rotated_dim,
            max(power_of_two(layer.rotated_dim), 16), rows, keys_per_pass, tile_tokens,
            num_warps=8, num_stages=stages, **gpu.pdl,
        )  # fmt: skip

    if tiled := batch.decode_tiled_tokens:
        splits = batch.kv_splits
        parts = output if splits == 1 else output.new_empty(tiled, heads, splits, size)
        weights = output.new_empty(tiled, heads, splits, dtype=torch.float32)
        launch(batch.decode_tiles, layer.decode_tile_tokens, parts, weights)
        if splits > 1:
            merge_splits(gpu, parts, weights, output)
    if batch.prefill_tiles is not None:
        launch(batch.prefill_tiles, PREFILL_TILE, output, None)
    return output


@triton.jit(do_not_specialize=["tokens", "block_table_stride"])
def _attend(
    absorbed, queries, cache, parts, weights, block_table, tiles, slots, positions, split_size,
    tokens, block_table_stride, scale,
    HEADS: tl.constexpr, QUERY_DIM: tl.constexpr, LATENT: tl.constexpr, BLOCK_L: tl.constexpr,
    ROTATED: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Without `weights`, the tiles are prefill tiles, whose context is never split."""
    if weights is None:
        tile = tiles + 3 * tl.program_id(1)
        first_token = tl.load(tile) + tl.load(tile + 2)
        count = tl.minimum(tl.load(tile + 1) - tl.load(tile + 2), TILE).to(tl.int32)
    else:
        tile = tiles + 2 * tl.program_id(1)
        first_token, count = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    first_position = tl.load(positions + first_token).to(tl.int32)
    pages = block_table + tl.load(slots + first_token) * block_table_stride
    first_row, split, splits = tl.program_id(0) * BLOCK_M, tl.program_id(2), tl.num_programs(2)
    end = first_position + tl.minimum(count, tl.cdiv(first_row + BLOCK_M, HEADS))
    share = tl.maximum(tl.load(split_size).to(tl.int32), tl.cdiv(end, splits))
    share = tl.cdiv(share, BLOCK_N) * BLOCK_N
    start = split * share
    end = tl.minimum(end, start + share)
    wait_for_inputs(PDL)
    if first_row >= count * HEADS:
        return

    row = first_row + tl.arange(0, BLOCK_M)
    token, head, is_real = first_token + row // HEADS, row % HEADS, row < count * HEADS
    lane, rotated_lane = tl.arange(0, BLOCK_L)[None, :], tl.arange(0, BLOCK_R)[None, :]
    inside = is_real[:, None] & (lane < LATENT)
    q = tl.load(absorbed + (head * tokens + token)[:, None] * LATENT + lane, inside, 0.0)
    own = queries + (token * HEADS + head + 1)[:, None] * QUERY_DIM - ROTATED + rotated_lane
    q_rotated = tl.load(own, is_real[:, None] & (rotated_lane < ROTATED), 0.0)

    output = tl.zeros([BLOCK_M, BLOCK_L], tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    running_max = tl.full([BLOCK_M], NEG_INF, tl.float32)
    for first_key in range(start, end, BLOCK_N):
        key = first_key + tl.arange(0, BLOCK_N)
        location = tl.load(pages + key // PAGE_SIZE, key < end, 0) * PAGE_SIZE + key % PAGE_SIZE
        entry, exists = (
            cache + location.to(tl.int64)[:, None] * (LATENT + ROTATED),
            (key < end)[:, None],
        )
        latent = tl.load(entry + lane, exists & (lane < LATENT), 0.0).to(q.dtype)
        k = tl.load(entry + LATENT + rotated_lane, exists & (rotated_lane < ROTATED), 0.0)
        scores = tl.dot(q_rotated, k.to(q.dtype).T, input_precision="ieee")
        scores = tl.dot(q, latent.T, scores, input_precision="ieee") * (scale * LOG2_E)
        visible = (first_position + row // HEADS)[:, None] >= key[None, :]
        scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, axis=1))
        shares, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        total, running_max = total * rescale + tl.sum(shares, axis=1), new_max
        output *= rescale[:, None]
        output = tl.dot(shares.to(q.dtype), latent, output, input_precision="ieee")

    total = tl.where(total == 0, 1.0, total)
    result = (token * HEADS + head) * splits + split
    output = (output / total[:, None]).to(parts.dtype.element_ty)
    tl.store(parts + result[:, None] * LATENT + lane, output, inside)
    if weights is not None:
        tl.store(weights + result, running_max + tl.log2(total), is_real)
