"""W8A16 GEMM: FP8 weights times a few dozen tokens in float16, on the tensor cores.

cuBLAS wants both operands in FP8. Here the weights are upcast in registers instead, which costs
no time while reading them is the limit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs
from tgi_trtllm._embedded.kernels.matmul.reference import W8A16_TILE_TOKENS

_TILE = 64
"""Rows of the weight for each program."""
_PROGRAMS = 256
"""About two for each multiprocessor. A weight with fewer tiles has its columns split too."""
_MAX_SPLITS = 4
_CACHE_LINE = tl.constexpr(128)
_PREFETCHED_LINES = tl.constexpr(4)


class GemmTiling(NamedTuple):
    splits: int
    inputs: int
    """Columns of the weight for each pass."""
    stages: int


def _tiling(gpu: Gpu, tiles: int) -> GemmTiling:
    """Measured on Hopper GPUs."""
    splits = min(max(_PROGRAMS // tiles, 1), _MAX_SPLITS)
    if not gpu.large_shared_memory:
        return GemmTiling(splits, 128, 3)
    return GemmTiling(splits, 128 if splits == 1 else 256, 4)


def split_k_sums(gpu: Gpu, x: Tensor, weight: Tensor) -> Tensor:
    """float32 [splits, tokens, outputs]: unscaled sums, each over a share of the inputs."""
    tokens, (outputs, inputs) = len(x), weight.shape
    tiles = -(-outputs // _TILE)
    tiling = _tiling(gpu, tiles)
    share = -(-inputs // (tiling.splits * tiling.inputs)) * tiling.inputs
    splits = -(-inputs // share)
    sums = x.new_empty(splits, tokens, outputs, dtype=torch.float32)
    _gemm[tiles, splits](
        x, weight, sums, tokens, outputs, inputs, share,
        max(power_of_two(tokens), W8A16_TILE_TOKENS), _TILE, tiling.inputs,
        inputs % tiling.inputs == 0, num_warps=2, num_stages=tiling.stages, **gpu.pdl,
    )  # fmt: skip
    return sums


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x, weight, sums, tokens, outputs, inputs, share,
    TOKENS: tl.constexpr, TILE: tl.constexpr, PASS: tl.constexpr, EVEN: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    # Past the end, rows of either operand repeat the last one, and their results are not stored.
    row = tl.arange(0, TOKENS)[None, :]
    output = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    weights = weight + tl.minimum(output, outputs - 1).to(tl.int64) * inputs
    values = x + tl.minimum(row, tokens - 1) * inputs
    first = tl.program_id(1) * share
    end = tl.minimum(first + share, inputs)
    if PDL:
        lines = first + tl.arange(0, _PREFETCHED_LINES) * _CACHE_LINE
        _prefetch(weights + tl.minimum(lines, end - 1)[None, :])
    wait_for_inputs(PDL)

    total = tl.zeros([TILE, TOKENS], tl.float32)
    for start in range(first, end, PASS):
        columns = start + tl.arange(0, PASS)
        if EVEN:
            w = tl.load(weights + columns[None, :], eviction_policy="evict_first")
            v = tl.load(values + columns[:, None])
        else:
            w = tl.load(weights + columns[None, :], columns[None, :] < end, 0.0)
            v = tl.load(values + columns[:, None], columns[:, None] < end, 0.0)
        # The weights are the left operand, as only that one may come from registers.
        total = tl.dot(w.to(v.dtype), v, total)
    targets = sums + (tl.program_id(1) * tokens + row) * outputs + output
    tl.store(targets, total, (row < tokens) & (output < outputs))


@triton.jit
def _prefetch(pointers):
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
