"""An embedding in plain PyTorch."""

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.matmul.reference import dequantize
from tgi_trtllm._embedded.kernels.operands import BlockScaled, Weight


def look_up(table: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Only these rows are widened. A dense table has this type already."""
    if isinstance(table, Tensor):
        return table.index_select(0, rows)
    (values, scales, zeros, row_scales), (height, width) = table.tensors, table.block
    chosen = BlockScaled(
        _gather(values, rows),
        _gather(scales, rows // height),
        (1, width),
        None if zeros is None else zeros[rows // height],
        None if row_scales is None else row_scales[rows],
    )
    return dequantize(chosen, dtype)


def _gather(matrix: Tensor, rows: Tensor) -> Tensor:
    """As bytes, since not every release of PyTorch indexes FP8."""
    return (
        matrix.view(torch.uint8)[rows].view(matrix.dtype) if matrix.itemsize == 1 else matrix[rows]
    )
