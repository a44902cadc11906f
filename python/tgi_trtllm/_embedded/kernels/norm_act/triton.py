"""The passes over activations between products: add and norm, SwiGLU, and FP8 rounding, fused."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels import operands
from tgi_trtllm._embedded.kernels.launch import Gpu, power_of_two, wait_for_inputs
from tgi_trtllm._embedded.kernels.operands import Linear, Norm, Quantized, Residual

_FP8_MAX = tl.constexpr(operands.FP8_MAX)
_MIN_SCALE = tl.constexpr(operands.MIN_SCALE)
_PIECE = 2048
"""Columns for each program, where nothing needs the whole row."""


@triton.jit
def _row_pass(
    source, pending, weight, output, scales, eps,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    offsets = row * WIDTH + columns
    narrow = source.dtype.element_ty
    wait_for_inputs(PDL)

    if GATED:
        gate = tl.load(source + row * WIDTH + offsets, inside, 0.0).to(tl.float32)
        up = tl.load(source + (row + 1) * WIDTH + offsets, inside, 0.0).to(tl.float32)
        x = tl.fdiv(gate * up, 1 + tl.exp(-gate))
    else:
        x = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    if pending is not None:
        total = (x + tl.load(pending + offsets, inside, 0.0).to(tl.float32)).to(narrow)
        tl.store(source + offsets, total, inside)
        x = total.to(tl.float32)
    if weight is not None:
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x *= tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x)) / _FP8_MAX, _MIN_SCALE)
        tl.store(scales + row, scale)
        x *= 1 / scale
    tl.store(output + offsets, x.to(output.dtype.element_ty), inside)


def _run(
    gpu: Gpu,
    stream: Residual,
    norm: Norm | None = None,
    *,
    gated: bool = False,
    dtype: torch.dtype | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    source = stream.value
    rows, width = len(source), source.shape[1] // (2 if gated else 1)
    output = source.new_empty(rows, width, dtype=dtype)
    block = power_of_two(width) if norm or scales is not None else _PIECE
    _row_pass[rows, -(-width // block)](
        source, stream.pending, norm and norm.weight, output, scales, norm.eps if norm else 0.0,
        width, block, gated, num_warps=min(max(block // 1024, 4), 16), **gpu.pdl,
    )  # fmt: skip
    stream.pending = None
    return output


def normalize(gpu: Gpu, stream: Residual, norm: Norm) -> Tensor:
    return _run(gpu, stream, norm)


def gate(gpu: Gpu, gate_up: Tensor) -> Tensor:
    return _run(gpu, Residual(gate_up), gated=True)


def quantize(
    gpu: Gpu, stream: Residual, dtype: torch.dtype, norm: Norm | None = None, *, gated: bool = False
) -> Quantized:
    """The scale also keeps float16 from overflowing where bfloat16 did not."""
    scales = stream.value.new_empty(len(stream.value), dtype=torch.float32)
    return Quantized(_run(gpu, stream, norm, gated=gated, dtype=dtype, scales=scales), scales)


@triton.jit
def _rescale(
    sums, row_scales, column_scales, bias, output,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    scales = tl.load(column_scales + columns, inside)
    wait_for_inputs(PDL)
    x = tl.load(sums + row * WIDTH + columns, inside)
    for split in tl.static_range(1, SPLITS):
        x += tl.load(sums + (split * tl.num_programs(0) + row) * WIDTH + columns, inside)
    x *= scales * tl.load(row_scales + row)
    if bias is not None:
        x += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(output + row * WIDTH + columns, x.to(output.dtype.element_ty), inside)


def rescale(
    gpu: Gpu, sums: Tensor, row_scales: Tensor, linear: Linear, dtype: torch.dtype
) -> Tensor:
    """Finishes a product of unscaled values, which comes as [splits, rows, width]."""
    splits, rows, width = sums.shape
    output = sums.new_empty(rows, width, dtype=dtype)
    piece = _PIECE if splits == 1 else _PIECE // 4
    _rescale[rows, -(-width // piece)](
        sums, row_scales, linear.scale, linear.bias, output, width, piece, splits, **gpu.pdl
    )
    return output
