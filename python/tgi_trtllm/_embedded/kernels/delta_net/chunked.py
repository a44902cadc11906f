"""The delta rule in blocks of tokens, on the tensor cores, for prefill tiles.

Within a block, each token's update depends on the earlier ones through a triangular system. After
the convolution, one kernel inverts those of all blocks side by side, and another carries the state
from block to block.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.params import PREFILL_TILE
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.delta_net.inputs import locate, log_decay, silu, unit_length
from tgi_trtllm._embedded.kernels.delta_net.params import DeltaNetParams
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs

_CONVOLVED = 16
"""Tokens for each program."""
_ROWS = 32
"""Of a head's state, for each program."""


def scan(
    gpu: Gpu,
    qkvz: Tensor,
    gates: Tensor,
    layer: DeltaNetParams,
    batch: Batch,
    tiles: Tensor,
    output: Tensor,
) -> None:
    pool, rings, runs = batch.layer_states(layer.layer)
    tokens, heads = len(qkvz), layer.value_heads
    # float32 has no tensor cores, and without them a large block does not fit the registers.
    block, precision = (16, "ieee") if qkvz.itemsize == 4 else (64, "tf32")
    mixed = qkvz.new_empty(tokens, layer.channels)
    squares = qkvz.new_empty(tokens, heads, 2, block)
    log_decays = qkvz.new_empty(tokens, heads, dtype=torch.float32)
    key_block = max(power_of_two(layer.key_dim), 16)
    sizes = layer.key_heads, heads, layer.key_dim, layer.value_dim, block, key_block
    _convolve[2 * layer.key_heads + heads, PREFILL_TILE // _CONVOLVED, len(tiles)](
        qkvz, layer.convolution, rings, mixed, tiles, batch.positions, runs, *sizes[:4],
        _CONVOLVED, power_of_two(max(layer.key_dim, layer.value_dim)), len(layer.convolution),
        *rings.shape[1:], **gpu.pdl,
    )  # fmt: skip
    _invert[heads, PREFILL_TILE // block, len(tiles)](
        mixed, gates, layer.decay_rate, layer.decay_bias, squares, log_decays, tiles, *sizes,
        block.bit_length() - 1, precision, **gpu.pdl,
    )  # fmt: skip
    _scan[-(-layer.value_dim // _ROWS), heads, len(tiles)](
        mixed, squares, log_decays, pool, output, tiles, batch.positions, runs, *sizes, _ROWS,
        num_stages=2 if gpu.large_shared_memory else 1, **gpu.pdl,
    )  # fmt: skip


@triton.jit
def _convolve(
    qkvz, convolution, rings, mixed, tiles, positions, runs,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TOKENS: tl.constexpr, LANES: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
    WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one head of Q, K or V."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    STRIDE: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    head, tile = tl.program_id(0), tiles + 3 * tl.program_id(2)
    first, length = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    offset = tl.load(tile + 2).to(tl.int32) + tl.program_id(1) * TOKENS
    first_position = tl.load(positions + first).to(tl.int32)
    own, ring = qkvz + first * STRIDE, rings + tl.load(runs + first) * RING * WIDTH
    wait_for_inputs(PDL)
    if offset >= length:
        return

    is_value, index = head >= 2 * KEY_HEADS, offset + tl.arange(0, TOKENS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    start = tl.where(is_value, 2 * KEYS + (head - 2 * KEY_HEADS) * VALUE_DIM, head * KEY_DIM)
    in_head = tl.where(is_value, lane < VALUE_DIM, lane < KEY_DIM)
    channels, inside = start + lane, in_head & (index < length)
    total = tl.zeros([TOKENS, LANES], tl.float32)
    for tap in tl.static_range(TAPS):
        read = first_position + index + tap - (TAPS - 1)
        rows = locate(own, ring, read, first_position, STRIDE, RING, WIDTH)
        weight = tl.load(convolution + tap * CHANNELS + channels, in_head, 0.0)
        total += tl.load(rows + channels, inside & (read >= 0), 0.0).to(tl.float32) * weight
    x = silu(total)
    if not is_value:
        x = unit_length(x) * tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
    tl.store(mixed + (first + index) * CHANNELS + channels, x.to(mixed.dtype.element_ty), inside)


@triton.jit
def _invert(
    mixed, gates, decay_rate, decay_bias, squares, log_decays, tiles,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, LEVELS: tl.constexpr, PRECISION: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Writes the log of the decay since the block's start, and two squares: from prediction errors
    to updates, and from updates to outputs."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    head, tile = tl.program_id(0), tiles + 3 * tl.program_id(2)
    first, length = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    offset = tl.load(tile + 2).to(tl.int32) + tl.program_id(1) * BLOCK
    wait_for_inputs(PDL)
    if offset >= length:
        return

    dtype = mixed.dtype.element_ty
    index, lane = tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)[None, :]
    is_real, token = offset + index < length, first + offset + index
    queries = mixed + token[:, None] * (2 * KEYS + HEADS * VALUE_DIM) + lane
    queries += head // (HEADS // KEY_HEADS) * KEY_DIM
    in_key = is_real[:, None] & (lane < KEY_DIM)
    q, k = tl.load(queries, in_key, 0.0), tl.load(queries + KEYS, in_key, 0.0)

    logits = gates + token * 2 * HEADS + head
    strength = tl.sigmoid(tl.load(logits, is_real, 0.0).to(tl.float32))
    steps = log_decay(tl.load(logits + HEADS, is_real, 0.0), decay_rate, decay_bias, head)
    since_start = tl.cumsum(steps, 0)
    tl.store(log_decays + token * HEADS + head, since_start, is_real)
    later, earlier = index[:, None], index[None, :]
    between = since_start[:, None] - since_start[None, :]
    decay = tl.exp(tl.where(later >= earlier, between, -float("inf")))
    square = squares + (token[:, None] * HEADS + head) * 2 * BLOCK + earlier
    scores = tl.dot(q, k.T, input_precision="ieee") * decay
    tl.store(square + BLOCK, scores.to(dtype), is_real[:, None])

    # Inverts the identity plus the part of `system` below its diagonal. Each level joins pairs of
    # inverted diagonal blocks, which unlike a power series has no terms that cancel.
    system = tl.dot(k, k.T, input_precision="ieee") * decay * strength[:, None]
    inverse = tl.where(later == earlier, 1.0, -tl.where((later ^ earlier) == 1, system, 0.0))
    for level in tl.static_range(1, LEVELS):
        joins = tl.where((later ^ earlier) >> level == 1, system, 0.0)
        joins = tl.dot(inverse, joins, input_precision=PRECISION)
        inverse -= tl.dot(joins, inverse, input_precision=PRECISION)
    tl.store(square, (inverse * strength[None, :]).to(dtype), is_real[:, None])


@triton.jit
def _scan(
    mixed, squares, log_decays, pool, output, tiles, positions, runs,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    head, tile = tl.program_id(1), tiles + 3 * tl.program_id(2)
    first, length = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    wait_for_inputs(PDL)
    # A chunk's first tile does the work of all its tiles.
    if (length == 0) | (tl.load(tile + 2) > 0):
        return

    dtype = mixed.dtype.element_ty
    index, lane = tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    row = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    saved = pool + ((tl.load(runs + first) * HEADS + head) * VALUE_DIM + row) * KEY_DIM
    in_state = (lane < KEY_DIM)[:, None] & (row < VALUE_DIM)
    state = tl.load(saved + lane[:, None], in_state, 0.0)
    state = tl.where(tl.load(positions + first) > 0, state, 0.0)
    queries = head // (HEADS // KEY_HEADS) * KEY_DIM + lane[None, :]
    for offset in range(0, length, BLOCK):
        token, is_real = (first + offset + index)[:, None], (offset + index < length)[:, None]
        in_key, in_value = is_real & (lane < KEY_DIM)[None, :], is_real & (row < VALUE_DIM)
        sources = mixed + token * CHANNELS
        q = tl.load(sources + queries, in_key, 0.0)
        k = tl.load(sources + KEYS + queries, in_key, 0.0)
        v = tl.load(sources + 2 * KEYS + head * VALUE_DIM + row, in_value, 0.0)
        square = squares + (token * HEADS + head) * 2 * BLOCK + index[None, :]
        last = first + tl.minimum(offset + BLOCK, length) - 1
        whole = tl.load(log_decays + last * HEADS + head)
        since_start = tl.load(log_decays + tl.minimum(token, last) * HEADS + head)

        before, decay = state.to(dtype), tl.exp(since_start)
        errors = (v - decay * tl.dot(k, before, input_precision="ieee")).to(dtype)
        updates = tl.dot(tl.load(square, is_real, 0.0), errors, input_precision="ieee")
        result = decay * tl.dot(q, before, input_precision="ieee")
        scores = tl.load(square + BLOCK, is_real, 0.0)
        result = tl.dot(scores, updates.to(dtype), result, input_precision="ieee")
        tl.store(output + (token * HEADS + head) * VALUE_DIM + row, result.to(dtype), in_value)
        updates = (updates * tl.exp(whole - since_start)).to(dtype)
        state = tl.dot(k.T, updates, state * tl.exp(whole), input_precision="ieee")
    tl.store(saved + lane[:, None], state, in_state)
