"""Launches `delta_decode.cu`, which takes the published models' head size in 16 bits."""

from functools import cache

from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.cuda.kernel import Constant, Kernel
from tgi_trtllm._embedded.kernels.delta_net.params import L2_EPS, DeltaNetParams
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.states import PREFILL

_HEAD_DIM = 128
_LARGEST_CLUSTER = 8


def suits(gpu: Gpu, qkvz: Tensor, layer: DeltaNetParams) -> bool:
    """Only measured on Hopper. It needs clusters, and a ring whose rows start on 8 bytes."""
    fits = layer.value_heads <= _LARGEST_CLUSTER * layer.key_heads and layer.value_heads % 2 == 0
    is_16_bits = qkvz.itemsize == 2 and layer.norm.weight.dtype == qkvz.dtype
    return gpu.has_wgmma and fits and is_16_bits and layer.key_dim == layer.value_dim == _HEAD_DIM


def delta_decode(
    gpu: Gpu, qkvz: Tensor, gates: Tensor, layer: DeltaNetParams, batch: Batch, output: Tensor
) -> None:
    pool, rings, runs = batch.layer_states(layer.layer)
    kernel = _kernel(
        gpu,
        DTYPE=qkvz.dtype,
        KEY_HEADS=layer.key_heads,
        CLUSTER=layer.value_heads // layer.key_heads,
        TAPS=len(layer.convolution),
        RING=rings.shape[1],
    )
    tiles = batch.decode_tiles
    kernel(
        (layer.value_heads, min(len(tiles), gpu.processors)), qkvz, gates, layer.convolution,
        layer.decay_rate, layer.decay_bias, layer.norm.weight, pool, rings, output, tiles,
        batch.slots, batch.positions, runs, len(qkvz), len(tiles), float(layer.norm.eps),
    )  # fmt: skip


@cache
def _kernel(gpu: Gpu, **constants: Constant) -> Kernel:
    constants |= {"PREFILL": PREFILL, "L2_EPS": L2_EPS}
    return Kernel(gpu, "delta_net/delta_decode.cu", constants, 256, 2 * (16 * _HEAD_DIM + 16))
