"""The experts of a few tokens: every assignment reads its own expert, so nothing is sorted."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs
from tgi_trtllm._embedded.kernels.matmul.fused_gemv import (
    VECTOR,
    Tiling,
    fold,
    gemv_kernel,
    pass_columns,
)
from tgi_trtllm._embedded.kernels.matmul.mma_gemv import MAX_SUMMED_EXPERTS, mma_gemv
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout
from tgi_trtllm._embedded.kernels.matmul.weight_tiles import load_columns, weight_arguments
from tgi_trtllm._embedded.kernels.moe.combine import combine
from tgi_trtllm._embedded.kernels.moe.reference import Experts, Routing
from tgi_trtllm._embedded.kernels.norm_act.triton import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Glu, Normed, Weight, source_of

# Measured on Hopper GPUs.
_PROJECTION = Tiling(8, 1024, 4)
_DOWN = Tiling(4, 2048, 8)
"""Its columns are those of all a token's experts together."""


def run_experts(
    gpu: Gpu, x: Activations, routing: Routing, experts: Experts, add_to: Tensor | None
) -> Tensor:
    (tokens, top_k), down = routing.experts.shape, experts.down
    activations = _project(gpu, x, routing, experts.gate_up, experts.gate_up_bias, experts.glu)
    if top_k <= MAX_SUMMED_EXPERTS and Layout.of(down, activations.dtype, None).suits(gpu):
        return mma_gemv(gpu, activations, down, experts.down_bias, None, add_to, *routing)
    if not isinstance(down, Tensor) or experts.down_bias is not None:
        outputs = _project(gpu, activations, routing, down, experts.down_bias, None)
        return combine(gpu, outputs, routing, add_to)
    (_, hidden, inputs), ranks = down.shape, power_of_two(top_k)
    result = activations.new_empty(tokens, hidden) if add_to is None else add_to
    _down[-(-hidden // _DOWN.outputs), tokens](
        activations, down, *routing, result, top_k, ranks, hidden, inputs, _DOWN.outputs,
        pass_columns(inputs, _DOWN.inputs // ranks), add_to is not None,
        num_warps=_DOWN.warps, **gpu.pdl,
    )  # fmt: skip
    return result


def _project(
    gpu: Gpu, x: Activations, routing: Routing, weight: Weight, bias: Tensor | None, glu: Glu | None
) -> Tensor:
    """A row for each assignment, from a row for each token or each assignment."""
    layout = Layout.of(weight, source_of(x).dtype, glu)
    if glu and layout.bits < 16 and layout.suits(gpu):
        return mma_gemv(gpu, x, weight, bias, glu, experts=routing.experts)
    x, norm = (x.stream.settle(), x.norm) if isinstance(x, Normed) else (materialize(gpu, x), None)
    assignments, (_, rows, inputs) = routing.experts.numel(), weight.shape
    output = x.new_empty(assignments, rows // 2 if glu else rows)
    tensors, constants = weight_arguments(gpu, weight)
    _expert_gemv[-(-rows // _PROJECTION.outputs), assignments](
        x, norm and norm.weight, *tensors, bias, routing.experts, output,
        norm.eps if norm else 0.0, assignments // len(x), rows, output.shape[1], inputs,
        _PROJECTION.outputs, pass_columns(inputs, _PROJECTION.inputs), *constants, glu,
        num_warps=_PROJECTION.warps, **gpu.pdl,
    )  # fmt: skip
    return output


@triton.jit
def _expert_gemv(
    x, norm_weight, weight, scales, zeros, row_scales, bias, experts, output, eps,
    READERS: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE: tl.constexpr, PASS: tl.constexpr, ENCODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr, GLU: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    assignment = tl.program_id(1)
    wait_for_inputs(PDL)
    expert = tl.load(experts + assignment)
    if expert >= 0:
        gemv_kernel(
            x + assignment // READERS * INPUTS, norm_weight, weight, scales, zeros, row_scales,
            None, bias, output + assignment * OUTPUTS, 1, eps, OUTPUTS, INPUTS, 1, TILE, PASS,
            ENCODING, BLOCK_ROWS, BLOCK_COLUMNS, GLU, ADD=False, PDL=False, first_row=expert * ROWS,
        )  # fmt: skip


@triton.jit
def _down(
    x, weight, experts, routing_weights, result,
    TOP_K: tl.constexpr, RANKS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE: tl.constexpr, PASS: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program sums a few outputs over all of a token's experts, so it needs no atomics."""
    token = tl.program_id(1)
    if tl.load(experts + token * TOP_K) < 0:
        wait_for_inputs(PDL)
        return

    # The experts lie side by side, `PASS` columns each. With an axis of their own, Triton 3.9
    # would lay the operands out differently, and pass the weights through shared memory.
    lanes = tl.arange(0, RANKS * PASS)[None, None, :]
    columns = tl.max_contiguous(lanes % PASS, [1, 1, VECTOR])
    # Past the end, ranks and rows of the weight repeat the last one, and count for nothing.
    expert = tl.zeros_like(lanes)
    shares = tl.zeros(lanes.shape, tl.float32)
    for rank in tl.static_range(TOP_K):
        expert = tl.where(lanes // PASS >= rank, tl.load(experts + token * TOP_K + rank), expert)
        share = tl.load(routing_weights + token * TOP_K + rank)
        shares = tl.where(lanes // PASS == rank, share, shares)
    outputs = tl.program_id(0) * TILE + tl.arange(0, TILE)
    weight_rows = expert * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)[None, :, None]
    weights = weight + weight_rows.to(tl.int64) * INPUTS
    inputs = x + (token * TOP_K + tl.minimum(lanes // PASS, TOP_K - 1)) * INPUTS
    # The routing is two kernels old, so the first weights can be on their way already.
    w = load_columns(weights, columns, INPUTS, PASS, "evict_first")
    wait_for_inputs(PDL)

    targets = result + token * OUTPUTS + outputs[None, :]
    y = tl.load(targets, outputs[None, :] < OUTPUTS).to(tl.float32) if ADD else 0.0
    sums = tl.zeros([1, TILE, RANKS * PASS // VECTOR], tl.float32)
    for start in tl.static_range(0, INPUTS, PASS):
        if start > 0:
            w = load_columns(weights, start + columns, INPUTS, PASS, "evict_first")
        values = load_columns(inputs, start + columns, INPUTS, PASS, "").to(tl.float32)
        sums += fold(w.to(tl.float32) * (values * shares))
    y += tl.sum(sums, axis=2)
    tl.store(targets, y.to(result.dtype.element_ty), outputs[None, :] < OUTPUTS)
