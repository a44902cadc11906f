"""Gathers a quantized table's rows and widens them in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.embedding import reference
from tgi_trtllm._embedded.kernels.matmul.weight_tiles import load_tile, weight_arguments
from tgi_trtllm._embedded.kernels.operands import Weight

_COLUMNS = 1024


def look_up(gpu: Gpu, table: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(table, Tensor):
        return reference.look_up(table, rows, dtype)
    tensors, constants = weight_arguments(gpu, table)
    output = rows.new_empty(len(rows), width := table.shape[1], dtype=dtype)
    _look_up[len(rows), -(-width // _COLUMNS)](
        *tensors, rows, output, rows.stride(0), width, _COLUMNS, *constants
    )
    return output


@triton.jit(do_not_specialize=["rows", "stride"])
def _look_up(
    table, scales, zeros, row_scales, rows, output, stride,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ENCODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    token, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS
    row = tl.load(rows + token * stride + tl.arange(0, 1))
    values = load_tile(
        table, scales, zeros, row_scales, row, start, WIDTH, COLUMNS, ENCODING, BLOCK_ROWS,
        BLOCK_COLUMNS, "",
    )  # fmt: skip
    columns = start + tl.arange(0, COLUMNS)[None, :]
    tl.store(output + token * WIDTH + columns, values.to(output.dtype.element_ty), columns < WIDTH)
