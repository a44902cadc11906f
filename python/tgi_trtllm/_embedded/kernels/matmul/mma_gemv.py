"""Launches `mma_gemv.cu`."""

from functools import cache
from typing import Literal, NamedTuple

from torch import Tensor

from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.matmul.sizes import MAX_GEMV_TOKENS
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout, tensors_of
from tgi_trtllm._embedded.kernels.norm_act.triton import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Glu, Norm, Normed, Weight, source_of

MAX_SUMMED_EXPERTS = 16
_HELD_INPUTS = 384
"""Those that a warp can keep in registers."""
_WARPS = 16
"""Of a block that has a multiprocessor to itself."""


class _Work(NamedTuple):
    layout: Layout
    norm_bytes: int
    adds: bool
    routing: Literal["no_experts", "each_expert", "summed_experts"]
    top_k: int


class Tiling(NamedTuple):
    rows: int
    """Of the weight, in a tile."""
    parts: int
    """The warps that share a row."""
    depth: int
    """Loads in flight for each row of a thread."""
    resident: int
    """Blocks on each multiprocessor."""


def _tiling(gpu: Gpu, work: _Work) -> Tiling:
    """Measured on an H100."""
    layout = work.layout
    if work.routing == "summed_experts":
        parts = max(8 // work.top_k, 2)
        resident = max(_WARPS // (parts * work.top_k), 1)
        return Tiling(16, parts, 2 * resident, resident)
    tiles = layout.rows // 16 * work.top_k
    if layout.inputs > _WARPS * _HELD_INPUTS:
        return Tiling(32, _WARPS, 2, 1) if layout.bits == 4 else Tiling(16, 24, 2, 1)
    if layout.inputs <= _WARPS // 2 * _HELD_INPUTS and tiles > gpu.processors:
        return Tiling(16, _WARPS // 2, 4, 2)
    if layout.bits == 16:
        return Tiling(16, _WARPS, 4, 1)
    return Tiling(32 if layout.bits == 4 and tiles > 8 * gpu.processors else 16, _WARPS, 2, 1)


def mma_gemv(
    gpu: Gpu,
    x: Activations,
    weight: Weight,
    bias: Tensor | None,
    glu: Glu | None = None,
    add_to: Tensor | None = None,
    experts: Tensor | None = None,
    shares: Tensor | None = None,
) -> Tensor:
    """With `experts`, [tokens, top_k], it gives a row for each assignment. With their `shares` too,
    it takes such rows, and gives each token's weighted sum."""
    layout = Layout.of(weight, source_of(x).dtype, glu)
    norm: Norm | None = None
    if isinstance(x, Normed) and layout.inputs <= _WARPS * _HELD_INPUTS:
        norm = x.norm
        x = x.stream.settle()
    x = materialize(gpu, x)
    work = _Work(layout, norm.weight.itemsize if norm else 0, add_to is not None, "no_experts", 1)
    tokens, groups = len(x), 1
    if experts is not None:
        tokens, groups = 1, experts.numel() if shares is None else len(experts)
        work = work._replace(
            routing="each_expert" if shares is None else "summed_experts", top_k=experts.shape[1]
        )
    output = x.new_empty(tokens * groups, layout.outputs) if add_to is None else add_to
    kernel, tiling = _kernel(gpu, work)
    tiles = -(-layout.rows // tiling.rows)
    turns = -(-tiles // max(gpu.processors * tiling.resident // groups, 1))
    kernel(
        (-(-tiles // turns), groups), x, norm.weight if norm else None, *tensors_of(weight), bias,
        experts, shares, output, tokens, float(norm.eps if norm else 0),
    )  # fmt: skip
    return output


@cache
def _kernel(gpu: Gpu, work: _Work) -> tuple[Kernel, Tiling]:
    tiling, layout = _tiling(gpu, work), work.layout
    # In a step, a warp takes 64 bytes of each row. Fewer warps may need no more steps.
    spans = -(-layout.row_bytes // 64)
    steps = -(-spans // tiling.parts)
    parts = -(-spans // steps)
    warps = parts * (work.top_k if work.routing == "summed_experts" else 1)
    constants = layout.constants | {
        "ROWS": tiling.rows,
        "PARTS": parts,
        "DEPTH": min(tiling.depth, steps),
        "RESIDENT": tiling.resident,
        "HOLDS": steps * 512 // layout.bits <= _HELD_INPUTS,
        "NORM": ("no_norm", "norm_16_bits", "norm_float32")[work.norm_bytes // 2],
        "ADD": work.adds,
        "ROUTING": work.routing,
        "TOP_K": work.top_k,
    }
    shared_bytes = 4 * warps * MAX_GEMV_TOKENS * (2 * (tiling.rows + 4) + 1)
    return Kernel(gpu, "matmul/mma_gemv.cu", constants, 32 * warps, shared_bytes), tiling
