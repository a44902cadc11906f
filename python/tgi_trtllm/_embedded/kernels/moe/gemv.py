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
    load_columns,
    pass_columns,
)
from tgi_trtllm._embedded.kernels.moe.reference import Routing
from tgi_trtllm._embedded.kernels.norm_act.triton import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Normed

# Measured on Hopper GPUs.
_GATE_UP = Tiling(8, 1024, 4)
_DOWN = Tiling(4, 2048, 8)
"""Its columns are those of all a token's experts together."""


def add_experts(
    gpu: Gpu, x: Activations, routing: Routing, gate_up: Tensor, down: Tensor, add_to: Tensor
) -> None:
    x, norm = (x.stream.settle(), x.norm) if isinstance(x, Normed) else (materialize(gpu, x), None)
    tokens, top_k = routing.experts.shape
    _, hidden, inner = down.shape
    activations = x.new_empty(tokens * top_k, inner)
    _gate_up[-(-2 * inner // _GATE_UP.outputs), tokens * top_k](
        x, norm and norm.weight, gate_up, routing.experts, activations, norm.eps if norm else 0.0,
        top_k, inner, hidden, _GATE_UP.outputs, pass_columns(hidden, _GATE_UP.inputs),
        num_warps=_GATE_UP.warps, **gpu.pdl,
    )  # fmt: skip
    ranks = power_of_two(top_k)
    _down[-(-hidden // _DOWN.outputs), tokens](
        activations, down, *routing, add_to,
        top_k, ranks, hidden, inner, _DOWN.outputs, pass_columns(inner, _DOWN.inputs // ranks),
        num_warps=_DOWN.warps, **gpu.pdl,
    )  # fmt: skip


@triton.jit
def _gate_up(
    x, norm_weight, weight, experts, output, eps,
    TOP_K: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, TILE: tl.constexpr,
    PASS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    assignment = tl.program_id(1)
    wait_for_inputs(PDL)
    expert = tl.load(experts + assignment).to(tl.int64)
    if expert >= 0:
        gemv_kernel(
            x + assignment // TOP_K * INPUTS, norm_weight, weight + expert * 2 * OUTPUTS * INPUTS,
            None, None, output + assignment * OUTPUTS, 1, eps, OUTPUTS, INPUTS,
            TOKENS=1, TILE=TILE, PASS=PASS, GATED=True, ADD=False, PDL=False,
        )  # fmt: skip


@triton.jit
def _down(
    x, weight, experts, routing_weights, add_to,
    TOP_K: tl.constexpr, RANKS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    TILE: tl.constexpr, PASS: tl.constexpr, PDL: tl.constexpr,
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

    targets = add_to + token * OUTPUTS + outputs[None, :]
    y = tl.load(targets, outputs[None, :] < OUTPUTS).to(tl.float32)
    sums = tl.zeros([1, TILE, RANKS * PASS // VECTOR], tl.float32)
    for start in tl.static_range(0, INPUTS, PASS):
        if start > 0:
            w = load_columns(weights, start + columns, INPUTS, PASS, "evict_first")
        values = load_columns(inputs, start + columns, INPUTS, PASS, "").to(tl.float32)
        sums += fold(w.to(tl.float32) * (values * shares))
    y += tl.sum(sums, axis=2)
    tl.store(targets, y.to(add_to.dtype.element_ty), outputs[None, :] < OUTPUTS)
