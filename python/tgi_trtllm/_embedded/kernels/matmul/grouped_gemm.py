"""Launches `grouped_gemm.cu`."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.matmul.tma_gemm import block_kernel, slabs_of
from tgi_trtllm._embedded.kernels.matmul.tma_tiling import Block
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout, tensors_of
from tgi_trtllm._embedded.kernels.operands import Glu, Weight


class Tiling(NamedTuple):
    block: Block
    weight_slots: int
    input_slots: int


# Measured on an H200. Tiles of 128 rows and up to 256 tokens were no faster than the second.
NARROW = Tiling(Block(128, 2, (16, 32, 48, 64)), 4, 5)
TALL = Tiling(Block(192, 1, (16, 32, 48, 64, 96, 128, 160)), 4, 5)


def grouped_gemm(
    gpu: Gpu,
    groups: tuple[Tensor, Tensor],
    top_k: int,
    tiling: Tiling,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    glu: Glu | None,
) -> Tensor:
    """See `_gemm` in `moe/grouped.py`."""
    layout, (experts, tokens) = Layout.of(weight, x.dtype, glu), groups[0].shape
    output, (values, *scales) = x.new_empty(tokens * top_k, layout.outputs), tensors_of(weight)
    _kernel(gpu, layout, tiling, experts, top_k)(
        (gpu.processors * tiling.block.resident, 1),
        x, slabs_of(values, layout, tiling.block), *scales, bias, *groups,
        _counter(x.device, gated=glu is not None), output, tokens,
    )  # fmt: skip
    return output


@cache
def _kernel(gpu: Gpu, layout: Layout, tiling: Tiling, experts: int, top_k: int) -> Kernel:
    constants = layout.constants | {
        "EXPERTS": experts,
        "TOP_K": top_k,
        "TOKENS": max(tiling.block.widths),
        "WEIGHT_SLOTS": tiling.weight_slots,
        "INPUT_SLOTS": tiling.input_slots,
    }
    return block_kernel(gpu, "matmul/grouped_gemm.cu", constants, tiling.block)


@cache
def _counter(device: torch.device, *, gated: bool) -> Tensor:
    """Of the jobs drawn. A layer's second matmul draws while its first still runs."""
    return torch.zeros(1, dtype=torch.int32, device=device)
