"""Launches `tma_gemm.cu`."""

from functools import cache

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.cuda.kernel import Constant, Kernel
from tgi_trtllm._embedded.kernels.cuda.tensor_map import TensorMap
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.matmul import tma_tiling
from tgi_trtllm._embedded.kernels.matmul.sizes import MIXED_TILE_TOKENS
from tgi_trtllm._embedded.kernels.matmul.tma_tiling import CLUSTER, Block, Jobs
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout, tensors_of
from tgi_trtllm._embedded.kernels.operands import Residual, Weight

_LARGE_WEIGHT = 2**25
"""For a few tokens, a smaller one does not repay this kernel's longer start."""
_HEAD_ROWS, _HEAD_TOKENS = 2**16, 256
"""It reads a vocabulary's weight faster than cuBLAS, while that is the limit."""
_BAND_BYTES = 16 * 2**20


def suits(gpu: Gpu, layout: Layout) -> bool:
    # The TMA needs rows of whole chunks.
    return gpu.has_wgmma and layout.suits(gpu) and layout.outputs % 8 == 0


def is_fastest(gpu: Gpu, layout: Layout, tokens: int) -> bool:
    if not suits(gpu, layout):
        return False
    if layout.encoding == "dense" and not layout.glu:
        return layout.rows > _HEAD_ROWS and tokens <= _HEAD_TOKENS
    is_large = layout.encoding != "w8a8" and layout.rows * layout.inputs >= _LARGE_WEIGHT
    return is_large or tokens > MIXED_TILE_TOKENS[-1]


def gemm(
    gpu: Gpu,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    layout: Layout,
    add_to: Residual | None = None,
    token_scales: Tensor | None = None,
) -> Tensor:
    """`token_scales` are those of an `x` in FP8."""
    tokens, halves = len(x), layout.rows // layout.outputs
    output = add_to.settle() if add_to else x.new_empty(tokens, layout.outputs, dtype=layout.dtype)
    block, width, splits = tma_tiling.choose(gpu.processors, layout, tokens)
    blocks, whole, rest = Jobs.of(gpu.processors, layout, tokens, block, width)
    parts = x.new_empty(rest * (splits - 1), block.rows, width, dtype=torch.float32)
    values, scales, zeros, row_scales = tensors_of(weight)
    # A warpgroup stages up to 16 KiB of results at once.
    staged = width if width <= 128 * halves else width // 2
    band = max(_BAND_BYTES // (width * layout.inputs * x.itemsize), 4)
    _kernel(gpu, layout, block)(
        (min(whole + rest * splits, blocks), 1),
        TensorMap.of(x.view(torch.uint8), (width // CLUSTER, 128)),
        slabs_of(values, layout, block),
        TensorMap.of(output, (staged, 64 // halves)),
        scales, zeros, row_scales, bias, token_scales, parts, _arrivals(x.device, gpu.processors),
        tokens, width, band, whole // CLUSTER, splits, add_to is not None,
    )  # fmt: skip
    return output


def slabs_of(values: Tensor, layout: Layout, block: Block) -> TensorMap:
    """For `copy_slab` in `tma_tile.cuh`. Eights of rows count on from one expert to the next."""
    halves, size, flat = layout.rows // layout.outputs, layout.row_bytes, values.view(torch.uint8)
    count = (flat.numel() // size - layout.rows + layout.outputs) // 8
    eights = flat.as_strided((count, halves, 8, size), (8 * size, layout.outputs * size, size, 1))
    return TensorMap.of(eights, (block.rows // 8 // halves, halves, 8, 128))


def block_kernel(gpu: Gpu, file: str, constants: dict[str, Constant], block: Block) -> Kernel:
    """One that is built on `tma_tile.cuh`."""
    widths = ", ".join(map(str, block.widths))
    constants = constants | {"RESIDENT": block.resident, "WIDTHS": widths}
    # Each block costs a multiprocessor one more of its 228 KiB.
    shared_bytes, threads = (228 // block.resident - 1) * 1024, 128 + 2 * block.rows
    return Kernel(gpu, file, constants, threads, shared_bytes, block.widths)


@cache
def _kernel(gpu: Gpu, layout: Layout, block: Block) -> Kernel:
    return block_kernel(gpu, "matmul/tma_gemm.cu", layout.constants | {"CLUSTER": CLUSTER}, block)


@cache
def _arrivals(device: torch.device, processors: int) -> Tensor:
    """Counts the finished splits for each warpgroup of a wave. The kernel leaves it zero."""
    return torch.zeros(processors, 4, dtype=torch.int32, device=device)
