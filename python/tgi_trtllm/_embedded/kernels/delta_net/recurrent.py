"""The delta rule a token at a time, for decode tiles. A program keeps some rows of one head's state
in registers, so a step reads and writes the state once, however many tokens it has."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels import states
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.delta_net.inputs import locate, log_decay, silu, unit_length
from tgi_trtllm._embedded.kernels.delta_net.params import DeltaNetParams
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs

_PREFILL = tl.constexpr(states.PREFILL)
_ROWS = 16
"""Of a head's state, for each program. That is one warp, so its sums need no barrier."""


def recur(
    gpu: Gpu, qkvz: Tensor, gates: Tensor, layer: DeltaNetParams, batch: Batch, output: Tensor
) -> None:
    pool, rings, runs = batch.layer_states(layer.layer)
    taps = len(layer.convolution)
    _recur[-(-layer.value_dim // _ROWS), layer.value_heads, len(batch.decode_tiles)](
        qkvz, gates, layer.convolution, layer.decay_rate, layer.decay_bias, pool, rings, output,
        batch.decode_tiles, batch.slots, batch.positions, runs, len(qkvz),
        layer.key_heads, layer.value_heads, layer.key_dim, layer.value_dim,
        power_of_two(layer.key_dim), _ROWS, taps, power_of_two(taps), *rings.shape[1:],
        num_warps=1, **gpu.pdl,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _recur(
    qkvz, gates, convolution, decay_rate, decay_bias, pool, rings, output, tiles, slots, positions,
    runs, tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, TAPS: tl.constexpr, TAP_BLOCK: tl.constexpr,
    RING: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    STRIDE: tl.constexpr = CHANNELS + HEADS * VALUE_DIM
    head, tile = tl.program_id(1), tiles + 2 * tl.program_id(2)
    first = tl.load(tile)
    # A sequence's first tile does the work of all its tiles.
    follows = tl.load(slots + first - 1, first > 0, -1) == tl.load(slots + first)
    if follows | (tl.load(tile + 1) == 0):
        wait_for_inputs(PDL)
        return

    entry, resume = tl.load(runs + first), tl.load(runs + tokens + first).to(tl.int32)
    first_position = tl.load(positions + first).to(tl.int32)
    end = first_position + tl.load(runs + 2 * tokens + first).to(tl.int32)
    start = tl.where(resume == _PREFILL, first_position, resume)
    lane, row = tl.arange(0, BLOCK_K), tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    saved = pool + ((entry * HEADS + head) * VALUE_DIM + row[:, None]) * KEY_DIM + lane[None, :]
    in_state = (row < VALUE_DIM)[:, None] & (lane < KEY_DIM)[None, :]
    # The state is a step old, so it is on its way while the kernel before is still finishing.
    state = tl.where(start > 0, tl.load(saved, in_state, 0.0), 0.0)

    tap = tl.arange(0, TAP_BLOCK)[:, None]
    queries = (head // (HEADS // KEY_HEADS) * KEY_DIM + lane)[None, :]
    values = (2 * KEYS + head * VALUE_DIM + row)[None, :]
    in_key = (tap < TAPS) & (lane < KEY_DIM)[None, :]
    in_value = (tap < TAPS) & (row < VALUE_DIM)[None, :]
    query_taps = tl.load(convolution + tap * CHANNELS + queries, in_key, 0.0)
    key_taps = tl.load(convolution + tap * CHANNELS + KEYS + queries, in_key, 0.0)
    value_taps = tl.load(convolution + tap * CHANNELS + values, in_value, 0.0)
    own, own_gates = qkvz + first * STRIDE, gates + first * 2 * HEADS
    ring = rings + entry * RING * WIDTH
    wait_for_inputs(PDL)

    for position in range(start, end):
        if (position == first_position) & (position > start):
            tl.store(saved, state, in_state)
        read = position + tap - (TAPS - 1)
        rows = locate(own, ring, read, first_position, STRIDE, RING, WIDTH)
        key = unit_length(_convolve(rows + KEYS + queries, in_key & (read >= 0), key_taps))
        value = _convolve(rows + values, in_value & (read >= 0), value_taps)
        logits = locate(
            own_gates, ring + CHANNELS, position, first_position, 2 * HEADS, RING, WIDTH
        )
        state *= tl.exp(log_decay(tl.load(logits + HEADS + head), decay_rate, decay_bias, head))
        strength = tl.sigmoid(tl.load(logits + head).to(tl.float32))
        delta = strength * (value - tl.sum(state * key[None, :], axis=1))
        state += delta[:, None] * key[None, :]
        if position >= first_position:
            query = unit_length(_convolve(rows + queries, in_key & (read >= 0), query_taps))
            result = tl.sum(state * query[None, :], axis=1) * KEY_DIM**-0.5
            targets = output + ((first + position - first_position) * HEADS + head) * VALUE_DIM
            tl.store(targets + row, result.to(output.dtype.element_ty), row < VALUE_DIM)
    if resume == _PREFILL:
        tl.store(saved, state, in_state)


@triton.jit
def _convolve(pointers, inside, taps):
    return silu(tl.sum(tl.load(pointers, inside, 0.0).to(tl.float32) * taps.to(tl.float32), axis=0))
