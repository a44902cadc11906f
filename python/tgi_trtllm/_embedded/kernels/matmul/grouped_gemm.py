"""Launches `grouped_gemm.cu`."""

from functools import cache

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.matmul.tma_gemm import block_kernel, slabs_of
from tgi_trtllm._embedded.kernels.matmul.tma_tiling import Block
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout, tensors_of
from tgi_trtllm._embedded.kernels.operands import Weight

# Measured on an H200. Tiles of 128 rows and up to 256 tokens were no faster than the second.
NARROW = Block(128, 2, (16, 32, 48, 64))
TALL = Block(192, 1, (16, 32, 48, 64, 96, 128, 160))


def grouped_gemm(
    gpu: Gpu,
    layout: Layout,
    block: Block,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    groups: tuple[Tensor, Tensor],
    output: Tensor,
) -> None:
    """See `_gemm` in `moe/grouped.py`."""
    (experts, tokens), (values, *scales) = groups[0].shape, tensors_of(weight)
    _kernel(gpu, layout, block, experts, len(output) // tokens)(
        (gpu.processors * block.resident, 1),
        x, slabs_of(values, layout, block), *scales, bias, *groups,
        _counter(x.device, gated=layout.glu is not None), output, tokens,
    )  # fmt: skip


@cache
def _kernel(gpu: Gpu, layout: Layout, block: Block, experts: int, top_k: int) -> Kernel:
    constants = layout.constants | {"EXPERTS": experts, "TOP_K": top_k, "TOKENS": max(block.widths)}
    return block_kernel(gpu, "matmul/grouped_gemm.cu", constants, block)


@cache
def _counter(device: torch.device, *, gated: bool) -> Tensor:
    """Of the jobs drawn. A layer's second matmul draws while its first still runs."""
    return torch.zeros(1, dtype=torch.int32, device=device)
