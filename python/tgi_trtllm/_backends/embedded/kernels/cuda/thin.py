"""Products of a few rows, which take as long as reading the weight does.

That leaves arithmetic to spare, so the norm before a product and the activation or the addition
after it happen here too, and cost no kernel of their own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._backends.embedded.kernels.cuda.launch import Gpu, await_inputs, power_of_two
from tgi_trtllm._backends.embedded.kernels.operands import Linear, Norm

MAX_ROWS = 16
_ROWS = tl.constexpr(MAX_ROWS)


class Tiling(NamedTuple):
    outputs: int
    """Rows of the weight for each program."""
    inputs: int
    """Its columns for each pass."""
    warps: int
    stages: int = 1
    vec: int = 8


def takes(rows: int, linear: Linear) -> bool:
    if rows == 1:
        return True
    return rows <= MAX_ROWS and linear.scale is None and linear.weight.dtype != torch.float32


def _tiling(gpu: Gpu, rows: int, linear: Linear) -> Tiling:
    """Measured on an H100."""
    if rows > 1:
        return Tiling(32, 256, 4, 5 if gpu.roomy else 2)
    return Tiling(2, 2048, 4) if linear.scale is None else Tiling(4, 2048, 4)


def product(
    gpu: Gpu,
    x: Tensor,
    linear: Linear,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    add_to: Tensor | None = None,
) -> Tensor:
    rows, inputs = x.shape
    weight_rows = len(linear.weight)
    outputs = weight_rows // 2 if gated else weight_rows
    output = x.new_empty(rows, outputs) if add_to is None else add_to
    tiling = _tiling(gpu, rows, linear)
    columns = min(tiling.inputs, max(power_of_two(inputs), 16))
    (_one_row if rows == 1 else _few_rows)[(-(-weight_rows // tiling.outputs),)](
        x, norm and norm.gain, linear.weight, linear.scale, linear.bias, output,
        rows, norm.eps if norm else 0.0, outputs, inputs,
        tiling.outputs, columns, gated, add_to is not None, tiling.vec,
        num_warps=tiling.warps, num_stages=tiling.stages, **gpu.chaining,
    )  # fmt: skip
    return output


@triton.jit
def _weight_rows(OUTPUTS: tl.constexpr, TILE: tl.constexpr, GATED: tl.constexpr):
    """This program's rows of the weight. Under SwiGLU, each gate row is followed by its up row.
    Past the end they repeat the last one, whose results are not stored."""
    lanes = tl.program_id(0) * TILE + tl.arange(0, TILE)
    if GATED:
        return tl.minimum(lanes // 2, OUTPUTS - 1) + lanes % 2 * OUTPUTS
    else:
        return tl.minimum(lanes, OUTPUTS - 1)


@triton.jit
def _load_columns(pointers, columns, INPUTS: tl.constexpr, PASS: tl.constexpr, EVICT: tl.constexpr):
    if INPUTS % PASS == 0:
        return tl.load(pointers + columns, eviction_policy=EVICT)
    else:
        return tl.load(pointers + columns, columns < INPUTS, 0.0, eviction_policy=EVICT)


@triton.jit
def _fold(x):
    """Sums the eight neighbouring columns that a thread holds, which frees its registers."""
    return tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 8, 8]), axis=2)


@triton.jit
def _finish(
    y, weight_rows, bias, output, rows,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
):  # fmt: skip
    if bias is not None:
        y += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
        y = gate * up / (1 + tl.exp(-gate))
    row = tl.arange(0, y.shape[0])[:, None]
    column = tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    inside = (row < rows) & (column < OUTPUTS)
    targets = output + row * OUTPUTS + column
    if ADD:
        y += tl.load(targets, inside).to(tl.float32)
    tl.store(targets, y.to(output.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _one_row(
    x, gain, weight, scale, bias, output, rows, eps, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE: tl.constexpr, PASS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    VEC: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    weight_rows = _weight_rows(OUTPUTS, TILE, GATED)
    weights = weight + weight_rows.to(tl.int64)[:, None] * INPUTS
    columns = tl.max_contiguous(tl.arange(0, PASS), VEC)[None, :]
    # The first weights are on their way while the kernel before is still finishing.
    w = _load_columns(weights, columns, INPUTS, PASS, "evict_first")
    await_inputs(CHAINED)

    sums = tl.zeros([TILE, PASS // 8], tl.float32)
    squares = tl.zeros([1, PASS // 8], tl.float32)
    for start in tl.static_range(0, INPUTS, PASS):
        if start > 0:
            w = _load_columns(weights, start + columns, INPUTS, PASS, "evict_first")
        values = _load_columns(x, start + columns, INPUTS, PASS, "").to(tl.float32)
        if gain is not None:
            squares += _fold(values * values)
            values *= _load_columns(gain, start + columns, INPUTS, PASS, "").to(tl.float32)
        sums += _fold(w.to(tl.float32) * values)

    y = tl.sum(sums, axis=1)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if scale is not None:
        y *= tl.load(scale + weight_rows)
    _finish(y[None, :], weight_rows, bias, output, rows, OUTPUTS, GATED, ADD)


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    x, gain, weight, scale, bias, output, rows, eps, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE: tl.constexpr, PASS: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    VEC: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    weight_rows = _weight_rows(OUTPUTS, TILE, GATED)
    weights = weight + weight_rows.to(tl.int64)[None, :] * INPUTS
    inputs = x + tl.minimum(tl.arange(0, _ROWS), rows - 1)[:, None] * INPUTS
    await_inputs(CHAINED)

    y = tl.zeros([_ROWS, TILE], tl.float32)
    squares = tl.zeros([_ROWS, PASS], tl.float32)
    for start in range(0, INPUTS, PASS):
        columns = start + tl.arange(0, PASS)
        w = _load_columns(weights, columns[:, None], INPUTS, PASS, "evict_first")
        values = _load_columns(inputs, columns[None, :], INPUTS, PASS, "")
        if gain is not None:
            squares += values.to(tl.float32) * values.to(tl.float32)
            values *= _load_columns(gain, columns[None, :], INPUTS, PASS, "")
        y = tl.dot(values, w, y)

    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares, axis=1) / INPUTS + eps)[:, None]
    _finish(y, weight_rows, bias, output, rows, OUTPUTS, GATED, ADD)
