"""GEMM with a `BlockScaled` weight and activations as they are. For a few dozen tokens, the weight
is widened in registers. For more, it is widened once into memory, for cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs
from tgi_trtllm._embedded.kernels.matmul.sizes import MIXED_TILE_TOKENS
from tgi_trtllm._embedded.kernels.matmul.weight_tiles import (
    load_columns,
    load_tile,
    weight_arguments,
)
from tgi_trtllm._embedded.kernels.norm_act.triton import rescale
from tgi_trtllm._embedded.kernels.operands import BlockScaled

_TILE, _PASS = 64, 128
_PROGRAMS = 512
"""A weight with fewer tiles has its columns split too."""
_MAX_SPLITS = 8
_DEQUANTIZED_ROWS, _DEQUANTIZED_COLUMNS = 16, 512


def gemm(gpu: Gpu, x: Tensor, weight: BlockScaled, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    tensors, constants = weight_arguments(gpu, weight)
    if len(x) > MIXED_TILE_TOKENS[-1]:
        dense = x.new_empty(outputs, inputs)
        _dequantize[-(-outputs // _DEQUANTIZED_ROWS), -(-inputs // _DEQUANTIZED_COLUMNS)](
            *tensors, dense, outputs, inputs, _DEQUANTIZED_ROWS, _DEQUANTIZED_COLUMNS, *constants,
            **gpu.pdl,
        )  # fmt: skip
        return functional.linear(x, dense, bias)
    tiles, columns = -(-outputs // _TILE), _PASS if x.itemsize == 2 else _PASS // 4
    share = -(-inputs // (min(max(_PROGRAMS // tiles, 1), _MAX_SPLITS) * columns)) * columns
    sums = x.new_empty(-(-inputs // share), len(x), outputs, dtype=torch.float32)
    _gemm[tiles, len(sums)](
        x, *tensors, sums, len(x), outputs, share, inputs,
        max(power_of_two(len(x)), MIXED_TILE_TOKENS[0]), _TILE, columns, *constants, **gpu.pdl,
    )  # fmt: skip
    return rescale(gpu, sums, None, bias, x.dtype)


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x, weight, scales, zeros, row_scales, sums, tokens, outputs, share,
    INPUTS: tl.constexpr, TOKENS: tl.constexpr, TILE: tl.constexpr, PASS: tl.constexpr,
    ENCODING: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    # Past the end, rows of either operand repeat the last one, and their results are not stored.
    token, output = tl.arange(0, TOKENS)[None, :], tl.program_id(0) * TILE + tl.arange(0, TILE)
    values, first = x + tl.minimum(token, tokens - 1) * INPUTS, tl.program_id(1) * share
    wait_for_inputs(PDL)

    total = tl.zeros([TILE, TOKENS], tl.float32)
    for index in range(first // PASS, tl.cdiv(tl.minimum(first + share, INPUTS), PASS)):
        w = load_tile(
            weight, scales, zeros, row_scales, tl.minimum(output, outputs - 1), index * PASS,
            INPUTS, PASS, ENCODING, BLOCK_ROWS, BLOCK_COLUMNS, "evict_first",
        )  # fmt: skip
        v = load_columns(values, index * PASS + tl.arange(0, PASS)[:, None], INPUTS, PASS, "")
        # The weights are the left operand, as only that one may come from registers.
        total = tl.dot(w.to(v.dtype), v, total, input_precision="ieee")
    targets = sums + (tl.program_id(1) * tokens + token) * outputs + output[:, None]
    tl.store(targets, total, (token < tokens) & (output < outputs)[:, None])


@triton.jit
def _dequantize(
    weight, scales, zeros, row_scales, dense, outputs,
    INPUTS: tl.constexpr, TILE: tl.constexpr, PASS: tl.constexpr, ENCODING: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    rows = tl.minimum(tl.program_id(0) * TILE + tl.arange(0, TILE), outputs - 1)
    start = tl.program_id(1) * PASS
    w = load_tile(
        weight, scales, zeros, row_scales, rows, start, INPUTS, PASS, ENCODING, BLOCK_ROWS,
        BLOCK_COLUMNS, "",
    )  # fmt: skip
    wait_for_inputs(PDL)
    columns = start + tl.arange(0, PASS)[None, :]
    targets = dense + rows.to(tl.int64)[:, None] * INPUTS + columns
    tl.store(targets, w.to(dense.dtype.element_ty), columns < INPUTS)
