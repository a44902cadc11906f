"""Loads tiles of a dense or `BlockScaled` weight, which is widened only in registers."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import wait_for_inputs
from tgi_trtllm._embedded.kernels.operands import BlockScaled

_DEQUANTIZED_ROWS, _DEQUANTIZED_COLUMNS = 16, 512


@triton.jit
def load_columns(pointers, columns, INPUTS: tl.constexpr, PASS: tl.constexpr, EVICT: tl.constexpr):
    if INPUTS % PASS == 0:
        return tl.load(pointers + columns, eviction_policy=EVICT)
    else:
        return tl.load(pointers + columns, columns < INPUTS, 0.0, eviction_policy=EVICT)


@triton.jit
def load_values(weight, rows, start, INPUTS: tl.constexpr, PASS: tl.constexpr, EVICT: tl.constexpr):
    """[rows, PASS], to be multiplied by what `load_scales` gives."""
    rows = rows.to(tl.int64)[:, None]
    if weight.dtype.element_ty == tl.uint8:
        columns = start // 2 + tl.arange(0, PASS // 2)[None, :]
        pairs = load_columns(weight + rows * (INPUTS // 2), columns, INPUTS // 2, PASS // 2, EVICT)
        return tl.interleave(_fp4(pairs.to(tl.uint16)), _fp4(pairs.to(tl.uint16) >> 4))
    else:
        columns = start + tl.arange(0, PASS)[None, :]
        return load_columns(weight + rows * INPUTS, columns, INPUTS, PASS, EVICT)


@triton.jit
def _fp4(codes):
    """E2M1's bits, put in float16's places, give its value over 2 ** 14, subnormals included."""
    return (((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def load_scales(
    scales, rows, columns, inputs, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    """float32 [rows, columns]. Past the last column, its scale repeats."""
    across = (inputs + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    blocks = tl.minimum(columns // BLOCK_COLUMNS, across - 1)[None, :]
    saved = tl.load(scales + (rows // BLOCK_ROWS).to(tl.int64)[:, None] * across + blocks)
    if scales.dtype.element_ty == tl.uint8:
        return ((saved.to(tl.int32) + 14) << 23).to(tl.float32, bitcast=True)
    else:
        return saved


@triton.jit
def load_tile(
    weight, scales, rows, start,
    INPUTS: tl.constexpr, PASS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """[rows, PASS]: a dense weight as it is, and a scaled one in float32."""
    w = load_values(weight, rows, start, INPUTS, PASS, EVICT)
    if scales is None:
        return w
    else:
        SHARED: tl.constexpr = min(BLOCK_COLUMNS, PASS)
        firsts = start + tl.arange(0, PASS // SHARED) * SHARED
        scale = load_scales(scales, rows, firsts, INPUTS, BLOCK_ROWS, BLOCK_COLUMNS)
        blocks = tl.reshape(w.to(tl.float32), [w.shape[0], PASS // SHARED, SHARED])
        return tl.reshape(blocks * scale[:, :, None], w.shape)


def dequantize(gpu: Gpu, weight: BlockScaled, like: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    dense = like.new_empty(outputs, inputs)
    _dequantize[-(-outputs // _DEQUANTIZED_ROWS), -(-inputs // _DEQUANTIZED_COLUMNS)](
        weight.values, weight.scales, dense, outputs, inputs, _DEQUANTIZED_ROWS,
        _DEQUANTIZED_COLUMNS, *weight.block, **gpu.pdl,
    )  # fmt: skip
    return dense


@triton.jit
def _dequantize(
    weight, scales, dense, outputs,
    INPUTS: tl.constexpr, TILE: tl.constexpr, PASS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.minimum(tl.program_id(0) * TILE + tl.arange(0, TILE), outputs - 1)
    start = tl.program_id(1) * PASS
    w = load_tile(weight, scales, rows, start, INPUTS, PASS, BLOCK_ROWS, BLOCK_COLUMNS, "")
    wait_for_inputs(PDL)
    columns = start + tl.arange(0, PASS)[None, :]
    targets = dense + rows.to(tl.int64)[:, None] * INPUTS + columns
    tl.store(targets, w.to(dense.dtype.element_ty), columns < INPUTS)
