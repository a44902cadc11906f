"""Gated DeltaNet on the GPU: the delta rule for each kind of tile, then the gated norm."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.params import PREFILL_TILE
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.delta_net import cuda
from tgi_trtllm._embedded.kernels.delta_net.chunked import scan
from tgi_trtllm._embedded.kernels.delta_net.inputs import silu
from tgi_trtllm._embedded.kernels.delta_net.params import DeltaNetParams
from tgi_trtllm._embedded.kernels.delta_net.recurrent import recur
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs

_HEADS_PER_PROGRAM = 8


def gated_delta_net(
    gpu: Gpu, qkvz: Tensor, gates: Tensor, layer: DeltaNetParams, batch: Batch
) -> Tensor:
    tokens, heads, size = len(qkvz), layer.value_heads, layer.value_dim
    output = qkvz.new_empty(tokens, heads * size)
    is_fused = cuda.suits(gpu, qkvz, layer)
    if batch.decode_tiled_tokens:
        (cuda.delta_decode if is_fused else recur)(gpu, qkvz, gates, layer, batch, output)
    tiles = batch.prefill_tiles
    if tiles is not None:
        scan(gpu, qkvz, gates, layer, batch, tiles, output)
    elif is_fused:
        return output
    _, rings, runs = batch.layer_states(layer.layer)
    programs = -(-heads // _HEADS_PER_PROGRAM)
    only = tiles if is_fused else None
    grid = (tokens, programs) if only is None else (PREFILL_TILE, programs, len(only))
    _finish[grid](
        output, qkvz, gates, layer.norm.weight, rings, batch.slots, batch.positions, runs, only,
        tokens, layer.norm.eps, heads, size, layer.channels, _HEADS_PER_PROGRAM, power_of_two(size),
        power_of_two(-(-layer.channels // programs)), *rings.shape[1:], **gpu.pdl,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _finish(
    output, qkvz, gates, norm_weight, rings, slots, positions, runs, tiles, tokens, eps,
    HEADS: tl.constexpr, VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr, HEAD_BLOCK: tl.constexpr,
    BLOCK_V: tl.constexpr, BLOCK_C: tl.constexpr, RING: tl.constexpr, WIDTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """It also writes the ring, now that nothing reads what that held. With prefill `tiles`, it
    takes only their tokens."""
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if tiles is not None:
        tile = tiles + 3 * tl.program_id(2)
        token += tl.load(tile + 2)
        if token >= tl.load(tile + 1):
            wait_for_inputs(PDL)
            return
        token += tl.load(tile)
    head = part * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    lane = tl.arange(0, BLOCK_V)[None, :]
    inside, own = (head < HEADS) & (lane < VALUE_DIM), qkvz + token * (CHANNELS + HEADS * VALUE_DIM)
    is_latest = tl.load(slots + token + RING, token + RING < tokens, -1) != tl.load(slots + token)
    ring = rings + (tl.load(runs + token) * RING + tl.load(positions + token) % RING) * WIDTH
    wait_for_inputs(PDL)

    targets = output + (token * HEADS + head) * VALUE_DIM + lane
    x = tl.load(targets, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / VALUE_DIM + eps)
    x *= tl.load(norm_weight + lane, lane < VALUE_DIM, 0.0).to(tl.float32)
    x *= silu(tl.load(own + CHANNELS + head * VALUE_DIM + lane, inside, 0.0).to(tl.float32))
    tl.store(targets, x.to(output.dtype.element_ty), inside)
    if is_latest:
        channel = part * BLOCK_C + tl.arange(0, BLOCK_C)
        tl.store(ring + channel, tl.load(own + channel, channel < CHANNELS), channel < CHANNELS)
        gate = part * 2 * HEAD_BLOCK + tl.arange(0, 2 * HEAD_BLOCK)
        logits = tl.load(gates + token * 2 * HEADS + gate, gate < 2 * HEADS)
        tl.store(ring + CHANNELS + gate, logits, gate < 2 * HEADS)
