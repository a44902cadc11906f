"""Launches `grouped_gemv.cu`."""

from functools import cache

from torch import Tensor

from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout, tensors_of
from tgi_trtllm._embedded.kernels.operands import Weight

_TOKENS, _ROWS = 16, 16
"""Of a group, and of the weight in a tile."""
_SPAN = 64
"""The bytes of a row that a warp takes in a step."""
_MOST_PARTS = 8
"""The warps that share a row."""
_MOST_STEPS = 3
_RESIDENT_WARPS = 16
"""A multiprocessor has registers for the inputs of that many steps of so many warps."""


def is_fastest(gpu: Gpu, layout: Layout) -> bool:
    """For up to about ten tokens an expert. The grouped GEMM reads wider weights as fast."""
    fits = layout.row_bytes <= _MOST_PARTS * _MOST_STEPS * _SPAN
    return layout.suits(gpu) and layout.bits == 4 and fits


def grouped_gemv(
    gpu: Gpu,
    layout: Layout,
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    groups: tuple[Tensor, Tensor],
    output: Tensor,
) -> None:
    """See `_gemm` in `moe/grouped.py`."""
    experts, tokens = groups[0].shape
    kernel, resident = _kernel(gpu, layout, experts, len(output) // tokens)
    kernel((gpu.processors * resident, 1), x, *tensors_of(weight), bias, *groups, output, tokens)


@cache
def _kernel(gpu: Gpu, layout: Layout, experts: int, top_k: int) -> tuple[Kernel, int]:
    """It, and its blocks on each multiprocessor. Measured on an H100."""
    spans = -(-layout.row_bytes // _SPAN)
    parts = power_of_two(-(-spans // _MOST_STEPS))
    steps, resident = -(-spans // parts), _RESIDENT_WARPS // parts
    constants = layout.constants | {"EXPERTS": experts, "TOP_K": top_k, "RESIDENT": resident}
    constants |= {"TOKENS": _TOKENS, "ROWS": _ROWS, "PARTS": parts}
    shared_bytes = parts * (32 * steps * 4 * 16 + 2 * _TOKENS * (_ROWS + 4) * 4)
    return Kernel(gpu, "matmul/grouped_gemv.cu", constants, 32 * parts, shared_bytes), resident
