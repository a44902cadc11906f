"""Fused passes over activations: residual add and RMSNorm, GLUs, and FP8 quantization."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from tgi_trtllm._embedded.kernels import operands
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs
from tgi_trtllm._embedded.kernels.operands import (
    Activations,
    Gated,
    Norm,
    Normed,
    Quantized,
    source_of,
)

_FP8_MAX = tl.constexpr(operands.FP8_MAX)
_MIN_SCALE = tl.constexpr(operands.MIN_SCALE)
_GLU_ALPHA, _GLU_LIMIT = tl.constexpr(operands.GLU_ALPHA), tl.constexpr(operands.GLU_LIMIT)
_PIECE = 2048
"""Columns for each program, where nothing needs the whole row."""


@triton.jit
def apply_glu(gate, up, GLU: tl.constexpr):
    """Each is the gate, times up, times a sigmoid."""
    if GLU == "geglu":
        # (1 + tanh(x)) / 2 is sigmoid(2x), and the factor is 2 sqrt(2 / pi).
        logit = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    elif GLU == "clamped_swiglu":
        gate = tl.minimum(gate, _GLU_LIMIT)
        up = tl.clamp(up, -_GLU_LIMIT, _GLU_LIMIT) + 1
        logit = _GLU_ALPHA * gate
    else:
        logit = gate
    return tl.fdiv(gate * up, 1 + tl.exp(-logit))


@triton.jit
def _norm_act(
    source, pending, weight, output, scales, eps,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, GLU: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < CHANNELS
    offsets = row * CHANNELS + columns
    dtype = source.dtype.element_ty
    gain = _load_gain(weight, columns, CHANNELS)
    # The matmul after a norm can then load its weight while the one before still runs.
    if PDL and weight is not None:
        gdc_launch_dependents()
    wait_for_inputs(PDL)

    if GLU is not None:
        gate = tl.load(source + row * CHANNELS + offsets, inside, 0.0).to(tl.float32)
        up = tl.load(source + (row + 1) * CHANNELS + offsets, inside, 0.0).to(tl.float32)
        x = apply_glu(gate, up, GLU)
    else:
        x = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    if pending is not None:
        total = (x + tl.load(pending + offsets, inside, 0.0).to(tl.float32)).to(dtype)
        tl.store(source + offsets, total, inside)
        x = total.to(tl.float32)
    x = _normed(x, weight, gain, eps, CHANNELS)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x)) / _FP8_MAX, _MIN_SCALE)
        tl.store(scales + row, scale)
        x *= 1 / scale
    tl.store(output + offsets, x.to(output.dtype.element_ty), inside)


def _run(
    gpu: Gpu, x: Activations, dtype: torch.dtype | None = None, scales: Tensor | None = None
) -> Tensor:
    source, glu, pending, norm = source_of(x), x.glu if isinstance(x, Gated) else None, None, None
    if isinstance(x, Normed):
        pending, norm, x.stream.pending = x.stream.pending, x.norm, None
    tokens, channels = len(source), source.shape[1] // (2 if glu else 1)
    output = source.new_empty(tokens, channels, dtype=dtype)
    block = power_of_two(channels) if norm or scales is not None else _PIECE
    _norm_act[tokens, -(-channels // block)](
        source, pending, norm and norm.weight, output, scales, norm.eps if norm else 0.0,
        channels, block, glu, num_warps=_warps(block), **gpu.pdl,
    )  # fmt: skip
    return output


def _warps(block: int) -> int:
    return min(max(block // 1024, 4), 16)


def materialize(gpu: Gpu, x: Activations) -> Tensor:
    return x if isinstance(x, Tensor) else _run(gpu, x)


def quantize(gpu: Gpu, x: Activations, dtype: torch.dtype) -> Quantized:
    """The scale also keeps float16 from overflowing where bfloat16 did not."""
    source = source_of(x)
    scales = source.new_empty(len(source), dtype=torch.float32)
    return Quantized(_run(gpu, x, dtype, scales), scales)


def add_normed(
    gpu: Gpu,
    stream: Tensor,
    branches: Sequence[tuple[Tensor, Norm | None]],
    norm: Norm,
    scale: float = 1.0,
) -> None:
    (first, first_norm), (second, second_norm), *_ = *branches, (None, None)
    tokens, channels = stream.shape
    block = power_of_two(channels)
    _add_normed[(tokens,)](
        stream, first, first_norm and first_norm.weight, second, second_norm and second_norm.weight,
        norm.weight, norm.eps, scale, channels, block, num_warps=_warps(block), **gpu.pdl,
    )  # fmt: skip


@triton.jit
def _add_normed(
    stream, first, first_weight, second, second_weight, weight, eps, scale,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < CHANNELS
    offsets = tl.program_id(0).to(tl.int64) * CHANNELS + columns
    first_gain = _load_gain(first_weight, columns, CHANNELS)
    second_gain = _load_gain(second_weight, columns, CHANNELS)
    gain = _load_gain(weight, columns, CHANNELS)
    wait_for_inputs(PDL)
    before = tl.load(stream + offsets, inside)
    x = _normed(tl.load(first + offsets, inside, 0.0), first_weight, first_gain, eps, CHANNELS)
    if second is not None:
        x += _normed(
            tl.load(second + offsets, inside, 0.0), second_weight, second_gain, eps, CHANNELS
        )
    x = _normed(x, weight, gain, eps, CHANNELS) + before.to(tl.float32)
    tl.store(stream + offsets, (x * scale).to(stream.dtype.element_ty), inside)


@triton.jit
def _load_gain(weight, columns, CHANNELS: tl.constexpr):
    """A norm's weight has left the caches since the last step, so it is loaded before the wait."""
    if weight is None:
        return 1.0
    else:
        return tl.load(weight + columns, columns < CHANNELS, 0.0)


@triton.jit
def _normed(x, weight, gain, eps, CHANNELS: tl.constexpr):
    y = x.to(tl.float32)
    if weight is not None:
        y *= tl.rsqrt(tl.sum(y * y) / CHANNELS + eps)
        y *= gain.to(tl.float32)
    return y


@triton.jit
def _rescale(
    sums, row_scales, column_scales, bias, output,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < CHANNELS
    if column_scales is not None:
        scales = tl.load(column_scales + columns, inside)
    wait_for_inputs(PDL)
    x = tl.load(sums + row * CHANNELS + columns, inside)
    for split in tl.static_range(1, SPLITS):
        x += tl.load(sums + (split * tl.num_programs(0) + row) * CHANNELS + columns, inside)
    if column_scales is not None:
        x *= scales * tl.load(row_scales + row)
    if bias is not None:
        x += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(output + row * CHANNELS + columns, x.to(output.dtype.element_ty), inside)


def rescale(
    gpu: Gpu,
    sums: Tensor,
    scales: tuple[Tensor, Tensor] | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The epilogue of a GEMM that comes as [K splits, tokens, outputs]. `scales` are those of the
    tokens and of the outputs."""
    splits, tokens, outputs = sums.shape
    output = sums.new_empty(tokens, outputs, dtype=dtype)
    piece = _PIECE if splits == 1 else _PIECE // 4
    _rescale[tokens, -(-outputs // piece)](
        sums, *scales or (None, None), bias, output, outputs, piece, splits, **gpu.pdl
    )
    return output
