"""GEMV: a matmul of a few tokens, which takes as long as reading the weight does.

That leaves arithmetic to spare, so the norm before it and the activation or the addition
after it happen here too, and cost no kernel of their own.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs
from tgi_trtllm._embedded.kernels.matmul.weight_tiles import (
    load_columns,
    load_scales,
    load_values,
    weight_arguments,
)
from tgi_trtllm._embedded.kernels.norm_act.triton import apply_glu, materialize
from tgi_trtllm._embedded.kernels.operands import Activations, BlockScaled, Glu, Normed, Weight

_TOKENS = 4
"""For each program, if there are several."""
VECTOR = tl.constexpr(8)
"""Neighbouring columns for each thread. If weights and inputs differed in this, as FP8 and
bfloat16 would by themselves, the inputs would have to pass through shared memory."""


class Tiling(NamedTuple):
    outputs: int
    """Rows of the weight for each program."""
    inputs: int
    """Its columns for each pass."""
    warps: int


SMALL = Tiling(4, 2048, 4)
"""See `SMALL_MATMUL_TOKENS`."""


def _tiling(tokens: int, weight: Weight) -> Tiling:
    """Measured on Hopper GPUs."""
    outputs, inputs = weight.shape
    if tokens > 1:
        return Tiling(8 if inputs < outputs <= 8192 else 4, 512, 2)
    # Here latency is the limit, so all of the weight is loaded before the inputs are there.
    if outputs <= 256:
        return Tiling(2, 8192, 8)
    if not isinstance(weight, Tensor) and inputs > 4096:
        return Tiling(8 if outputs > 8192 else 4, 1024, 2)
    if not isinstance(weight, Tensor) or weight.itemsize == 1:
        return Tiling(4, 1024 if inputs > 8192 else 2048, 4)
    if outputs > 16_384:
        return Tiling(2, 2048, 4)
    if outputs > inputs == 4096:
        return Tiling(4, 4096, 8)
    return Tiling(4, 1024, 2) if inputs > 8192 else Tiling(8, 1024, 4)


def pass_columns(inputs: int, limit: int) -> int:
    return max(min(power_of_two(inputs), limit), 16)


def gemv(
    gpu: Gpu,
    x: Activations,
    weight: Weight,
    bias: Tensor | None,
    glu: Glu | None = None,
    add_to: Tensor | None = None,
    tiling: Tiling | None = None,
) -> Tensor:
    x, norm = (x.stream.settle(), x.norm) if isinstance(x, Normed) else (materialize(gpu, x), None)
    tokens, inputs = x.shape
    outputs = len(weight) // 2 if glu else len(weight)
    output = x.new_empty(tokens, outputs) if add_to is None else add_to
    scale = weight.channel_scales if isinstance(weight, BlockScaled) and gpu.has_fp8 else None
    if isinstance(weight, BlockScaled) and scale is not None:
        weight = weight.values
    tiling = tiling or _tiling(tokens, weight)
    tensors, constants = weight_arguments(gpu, weight)
    _gemv[-(-len(weight) // tiling.outputs), -(-tokens // _TOKENS)](
        x, norm and norm.weight, *tensors, scale, bias, output,
        tokens, norm.eps if norm else 0.0, outputs, inputs, 1 if tokens == 1 else _TOKENS,
        tiling.outputs, pass_columns(inputs, tiling.inputs), *constants, glu, add_to is not None,
        num_warps=tiling.warps, **gpu.pdl,
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["tokens"])
def _gemv(
    x, norm_weight, weight, block_scales, zeros, row_scales, scale, bias, output, tokens, eps,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TOKENS: tl.constexpr, TILE: tl.constexpr,
    PASS: tl.constexpr, ENCODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, GLU: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(1) * TOKENS if TOKENS > 1 else 0
    gemv_kernel(
        x + first * INPUTS, norm_weight, weight, block_scales, zeros, row_scales, scale, bias,
        output + first * OUTPUTS, tokens - first, eps, OUTPUTS, INPUTS, TOKENS, TILE, PASS,
        ENCODING, BLOCK_ROWS, BLOCK_COLUMNS, GLU, ADD, PDL,
    )  # fmt: skip


@triton.jit
def gemv_kernel(
    x, norm_weight, weight, block_scales, zeros, row_scales, scale, bias, output, tokens, eps,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TOKENS: tl.constexpr, TILE: tl.constexpr,
    PASS: tl.constexpr, ENCODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, GLU: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
    first_row=0,
):  # fmt: skip
    """`first_row` picks one of several stacked weights."""
    # Past the end, rows of either operand repeat the last one, and their results are not stored.
    lanes = tl.program_id(0) * TILE + tl.arange(0, TILE)
    if GLU is not None:
        weight_rows = tl.minimum(lanes // 2, OUTPUTS - 1) + lanes % 2 * OUTPUTS
    else:
        weight_rows = tl.minimum(lanes, OUTPUTS - 1)
    weight_rows += first_row
    inputs = x + tl.minimum(tl.arange(0, TOKENS), tokens - 1)[:, None, None] * INPUTS
    columns = tl.max_contiguous(tl.arange(0, PASS), VECTOR)[None, None, :]
    # The first weights are on their way while the kernel before is still finishing.
    w = _load_weights(weight, weight_rows, 0, columns, INPUTS, PASS, ENCODING)
    wait_for_inputs(PDL)

    sums = tl.zeros([TOKENS, TILE, PASS // VECTOR], tl.float32)
    squares = tl.zeros([TOKENS, 1, PASS // VECTOR], tl.float32)
    for start in tl.static_range(0, INPUTS, PASS):
        if start > 0:
            w = _load_weights(weight, weight_rows, start, columns, INPUTS, PASS, ENCODING)
        values = load_columns(inputs, start + columns, INPUTS, PASS, "").to(tl.float32)
        if norm_weight is not None:
            squares += fold(values * values)
            values *= load_columns(norm_weight, start + columns, INPUTS, PASS, "").to(tl.float32)
        products = fold(w.to(tl.float32) * values)
        if block_scales is not None:
            firsts = start + tl.arange(0, PASS // VECTOR) * VECTOR
            block_scale, zero = load_scales(
                block_scales, zeros, row_scales, weight_rows, firsts, INPUTS, ENCODING, BLOCK_ROWS,
                BLOCK_COLUMNS,
            )  # fmt: skip
            if zeros is not None:
                products -= zero[None, :, :] * fold(values)
            products *= block_scale[None, :, :]
        sums += products

    y = tl.sum(sums, axis=2)
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares, axis=2) / INPUTS + eps)
    if scale is not None:
        y *= tl.load(scale + weight_rows)[None, :]
    if bias is not None:
        y += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    if GLU is not None:
        gate, up = tl.split(tl.reshape(y, [TOKENS, TILE // 2, 2]))
        y = apply_glu(gate, up, GLU)
    row = tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    inside = (row < tokens) & (column < OUTPUTS)
    targets = output + row * OUTPUTS + column
    if ADD:
        y += tl.load(targets, inside).to(tl.float32)
    tl.store(targets, y.to(output.dtype.element_ty), inside)


@triton.jit
def _load_weights(
    weight, rows, start, columns, INPUTS: tl.constexpr, PASS: tl.constexpr, ENCODING: tl.constexpr
):
    if ENCODING != "native":
        return load_values(weight, rows, start, INPUTS, PASS, ENCODING, "evict_first")[None, :, :]
    else:
        weights = weight + rows.to(tl.int64)[None, :, None] * INPUTS
        return load_columns(weights, start + columns, INPUTS, PASS, "evict_first")


@triton.jit
def fold(x):
    """Sums the columns that a thread holds, which frees its registers."""
    return tl.sum(tl.reshape(x, [x.shape[0], x.shape[1], x.shape[2] // VECTOR, VECTOR]), axis=3)
