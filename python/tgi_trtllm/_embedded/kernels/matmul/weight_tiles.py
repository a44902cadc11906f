"""Loads tiles of a dense or `BlockScaled` weight, which is widened only in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.operands import Weight


class WeightArguments(NamedTuple):
    tensors: tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
    """Values, scales, zeros and row scales."""
    constants: tuple[str, int, int]
    """How the values are encoded, and the block's rows and columns."""


def weight_arguments(gpu: Gpu, weight: Weight) -> WeightArguments:
    if isinstance(weight, Tensor):
        return WeightArguments((weight, None, None, None), ("native", 1, 1))
    values, scales, zeros, row_scales = weight.tensors
    encoding: str = weight.encoding
    if encoding == "nvfp4":
        scales = scales.view(torch.uint8)
    elif encoding == "fp8" and not gpu.has_fp8:
        encoding, values = "fp8_bits", values.view(torch.uint8)
    elif encoding in ("fp8", "int8"):
        encoding = "native"
    return WeightArguments((values, scales, zeros, row_scales), (encoding, *weight.block))


@triton.jit
def load_columns(pointers, columns, INPUTS: tl.constexpr, PASS: tl.constexpr, EVICT: tl.constexpr):
    if INPUTS % PASS == 0:
        return tl.load(pointers + columns, eviction_policy=EVICT)
    else:
        return tl.load(pointers + columns, columns < INPUTS, 0.0, eviction_policy=EVICT)


@triton.jit
def load_values(
    weight, rows, start,
    INPUTS: tl.constexpr, PASS: tl.constexpr, ENCODING: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """[rows, PASS], to go with what `load_scales` gives.

    Codes are decoded by putting their bits in float16's places, which is exact and faster than a
    conversion. The power of two by which they come out too small is in the scale.
    """
    rows = rows.to(tl.int64)[:, None]
    if ENCODING == "native" or ENCODING == "fp8_bits":
        columns = start + tl.arange(0, PASS)[None, :]
        w = load_columns(weight + rows * INPUTS, columns, INPUTS, PASS, EVICT)
        return _fp8(w) if ENCODING == "fp8_bits" else w
    else:
        columns = start // 2 + tl.arange(0, PASS // 2)[None, :]
        pairs = load_columns(weight + rows * (INPUTS // 2), columns, INPUTS // 2, PASS // 2, EVICT)
        codes = pairs.to(tl.uint16)
        return tl.interleave(_nibble(codes, ENCODING), _nibble(codes >> 4, ENCODING))


@triton.jit
def _nibble(codes, ENCODING: tl.constexpr):
    bits = codes & 15 if ENCODING == "int4" else ((codes & 7) << 9) | ((codes & 8) << 12)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def _fp8(saved):
    codes = saved.to(tl.uint16)
    return (((codes & 127) << 7) | ((codes & 128) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def load_scales(
    scales, zeros, row_scales, rows, columns,
    INPUTS: tl.constexpr, ENCODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """The scale and the zero, each float32 [rows, columns]. Past the last column, they repeat."""
    ACROSS: tl.constexpr = (INPUTS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    blocks = tl.minimum(columns // BLOCK_COLUMNS, ACROSS - 1)[None, :]
    blocks += (rows // BLOCK_ROWS).to(tl.int64)[:, None] * ACROSS
    saved = tl.load(scales + blocks)
    zero = tl.zeros(saved.shape, tl.float32)
    if ENCODING == "mxfp4":
        scale = ((saved.to(tl.int32) + 14) << 23).to(tl.float32, bitcast=True)
    elif ENCODING == "nvfp4":
        scale = _fp8(saved).to(tl.float32) * 2.0**22 * tl.load(row_scales + rows)[:, None]
    elif ENCODING == "int4":
        scale = saved.to(tl.float32) * 2.0**24
        zero = tl.load(zeros + blocks).to(tl.float32) * 2.0**-24
    elif ENCODING == "fp8_bits":
        scale = saved.to(tl.float32) * 2.0**8
    else:
        scale = saved.to(tl.float32)
    return scale, zero


@triton.jit
def load_tile(
    weight, scales, zeros, row_scales, rows, start,
    INPUTS: tl.constexpr, PASS: tl.constexpr, ENCODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """[rows, PASS]: a dense weight as it is, and a scaled one in float32. Past the last column it
    is finite, but need not be zero."""
    w = load_values(weight, rows, start, INPUTS, PASS, ENCODING, EVICT)
    if scales is None:
        return w
    else:
        SHARED: tl.constexpr = min(BLOCK_COLUMNS, PASS)
        firsts = start + tl.arange(0, PASS // SHARED) * SHARED
        scale, zero = load_scales(
            scales, zeros, row_scales, rows, firsts, INPUTS, ENCODING, BLOCK_ROWS, BLOCK_COLUMNS
        )
        blocks = tl.reshape(w.to(tl.float32), [w.shape[0], PASS // SHARED, SHARED])
        if zeros is not None:
            blocks -= zero[:, :, None]
        return tl.reshape(blocks * scale[:, :, None], w.shape)
