"""The experts of many tokens: a grouped GEMM, in which each expert multiplies its own tokens.

The Triton kernel takes what the CUDA ones do not. Its grid has room for the worst routing, and each
program finds its tile from the experts' counts. An expert with no tokens is not read.
"""

from functools import partial
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs
from tgi_trtllm._embedded.kernels.matmul import grouped_gemm, grouped_gemv, tma_gemm
from tgi_trtllm._embedded.kernels.matmul.sizes import most_tiles
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout
from tgi_trtllm._embedded.kernels.matmul.weight_tiles import (
    load_columns,
    load_tile,
    weight_arguments,
)
from tgi_trtllm._embedded.kernels.moe.reference import Experts, Routing
from tgi_trtllm._embedded.kernels.moe.routing import Groups, group
from tgi_trtllm._embedded.kernels.norm_act.triton import apply_glu
from tgi_trtllm._embedded.kernels.operands import BlockScaled, Glu, Weight


class Tiling(NamedTuple):
    tokens: int
    outputs: int
    """Rows of the weight for each program, gates and ups both counted."""
    input_bytes: int
    """Of each row, for each pass."""
    warps: int
    stages: int


_TILINGS = (
    Tiling(16, 64, 256, 4, 4),
    Tiling(32, 128, 256, 4, 3),
    Tiling(64, 128, 128, 4, 4),
    Tiling(128, 256, 128, 8, 4),
)
"""From each of `kernel_sizes`, as measured on Hopper GPUs."""


def _tiling(gpu: Gpu, x: Tensor, level: int, gated: bool) -> Tiling:
    # float32 has no tensor cores, and without them a large tile does not fit the registers.
    if x.itemsize == 4:
        return _TILINGS[0]
    if gated and level == 0:
        return Tiling(16, 64, 512, 4, 3)
    if gpu.large_shared_memory or level == 0:
        return _TILINGS[level]
    return Tiling(64, 128, 128, 4, 3)


def outputs(gpu: Gpu, x: Tensor, routing: Routing, experts: Experts, level: int) -> Tensor:
    """A row for each assignment. `level` indexes the last of `kernel_sizes` that `x` reaches."""
    groups = group(gpu, routing, len(experts.down), 1024 if level else 256)
    gemm = partial(_gemm, gpu, groups, routing.experts.shape[1], level)
    activations = gemm(x, experts.gate_up, experts.gate_up_bias, experts.glu)
    return gemm(activations, experts.down, experts.down_bias, None)


def _gemm(
    gpu: Gpu,
    groups: Groups,
    top_k: int,
    level: int,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    glu: Glu | None,
) -> Tensor:
    """The gated GEMM reads tokens and writes rows that are sorted by expert. The other one reads
    those, and writes a row for each assignment."""
    layout, (experts, tokens) = Layout.of(weight, x.dtype, glu), groups.assignments.shape
    output = x.new_empty(tokens * top_k, layout.outputs)
    if level == 0 and grouped_gemv.is_fastest(gpu, layout):
        grouped_gemv.grouped_gemv(gpu, layout, x, weight, bias, groups, output)
        return output
    if tma_gemm.suits(gpu, layout):
        block = grouped_gemm.TALL if level == len(_TILINGS) - 1 else grouped_gemm.NARROW
        grouped_gemm.grouped_gemm(gpu, layout, block, x, weight, bias, groups, output)
        return output
    tensors, constants = weight_arguments(gpu, weight)
    tiling = _tiling(gpu, x, level, glu is not None)
    if isinstance(weight, BlockScaled):
        # The widened tile takes registers beside the sums.
        tiling = tiling._replace(
            outputs=min(tiling.outputs, 128), input_bytes=min(tiling.input_bytes, 256)
        )
    tiles = most_tiles(len(output), experts, tiling.tokens)
    _grouped_gemm[(tiles * -(-layout.rows // tiling.outputs),)](
        x, *tensors, bias, *groups, output, tokens,
        experts, power_of_two(experts), top_k, layout.outputs, layout.inputs, glu,
        tiling.tokens, tiling.outputs, tiling.input_bytes // x.itemsize, *constants,
        num_warps=tiling.warps, num_stages=tiling.stages, **gpu.pdl,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _grouped_gemm(
    x, weight, scales, zeros, row_scales, bias, assignments, counts, output, tokens,
    EXPERTS: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr, GLU: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr,
    PASS: tl.constexpr, ENCODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    GATED: tl.constexpr = GLU is not None
    HALVES: tl.constexpr = 2 if GATED else 1
    COLUMNS: tl.constexpr = TILE // HALVES
    # For the second GEMM the groups are two kernels old, so it finds its tile before it waits.
    if GATED:
        wait_for_inputs(PDL)
    sizes = tl.load(counts + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < EXPERTS, 0)
    programs = tl.cdiv(sizes, ROWS) * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    earlier = tl.cumsum(programs, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    tile = tl.program_id(0) - tl.sum(tl.where(earlier, programs, 0))
    first_sorted = tl.sum(tl.where(earlier, sizes, 0))
    if not GATED:
        wait_for_inputs(PDL)
    if expert >= EXPERTS:
        return

    # Neighbouring programs share a tile of the weight, so it leaves memory once. Past the end,
    # rows of either operand repeat the last one, and their results are not stored.
    count = tl.load(counts + expert)
    rows = tile % tl.cdiv(count, ROWS) * ROWS + tl.arange(0, ROWS)
    first_column = tile // tl.cdiv(count, ROWS) * COLUMNS
    assignment = tl.load(assignments + expert * tokens + tl.minimum(rows, count - 1))
    sorted_rows = first_sorted + tl.minimum(rows, count - 1)
    # Gates and ups alternate, which leaves each pair in one thread's registers.
    lanes = tl.arange(0, TILE)
    weight_rows = tl.minimum(first_column + lanes // HALVES, OUTPUTS - 1)
    weight_rows += (expert * HALVES + lanes % HALVES) * OUTPUTS
    values = x + (assignment // TOP_K if GATED else sorted_rows).to(tl.int64)[:, None] * INPUTS

    y = tl.zeros([ROWS, TILE], tl.float32)
    for start in range(0, INPUTS, PASS):
        inputs = start + tl.arange(0, PASS)[None, :]
        v = load_columns(values, inputs, INPUTS, PASS, "")
        w = load_tile(
            weight, scales, zeros, row_scales, weight_rows, start, INPUTS, PASS, ENCODING,
            BLOCK_ROWS, BLOCK_COLUMNS, "evict_first" if ROWS <= 32 else "",
        )  # fmt: skip
        y = tl.dot(v, w.to(v.dtype).T, y, input_precision="ieee")
    if bias is not None:
        y += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, [ROWS, COLUMNS, 2]))
        y = apply_glu(gate, up, GLU)
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    targets = output + (sorted_rows if GATED else assignment).to(tl.int64)[:, None] * OUTPUTS
    inside = (rows < count)[:, None] & (columns < OUTPUTS)
    tl.store(targets + columns, y.to(output.dtype.element_ty), inside)
