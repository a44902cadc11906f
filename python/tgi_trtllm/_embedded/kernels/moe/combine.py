"""Sums each token's experts in the order of their ranks, so that every run gives the same sum."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import wait_for_inputs
from tgi_trtllm._embedded.kernels.moe.reference import Routing

_COLUMNS = 1024


def combine(gpu: Gpu, outputs: Tensor, routing: Routing, add_to: Tensor | None) -> Tensor:
    """`outputs` has a row for each assignment."""
    (tokens, top_k), hidden = routing.experts.shape, outputs.shape[1]
    result = outputs.new_empty(tokens, hidden) if add_to is None else add_to
    _combine[tokens, -(-hidden // _COLUMNS)](
        outputs, *routing, result, top_k, hidden, _COLUMNS, add_to is not None, **gpu.pdl
    )
    return result


@triton.jit
def _combine(
    outputs, experts, routing_weights, result,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_real = tl.load(experts + token * TOP_K) >= 0
    wait_for_inputs(PDL)
    if is_real:
        inside = columns < WIDTH
        targets = result + token * WIDTH + columns
        total = tl.load(targets, inside).to(tl.float32) if ADD else tl.zeros([BLOCK], tl.float32)
        for rank in tl.static_range(TOP_K):
            assignment = token * TOP_K + rank
            y = tl.load(outputs + assignment * WIDTH + columns, inside).to(tl.float32)
            total += tl.load(routing_weights + assignment) * y
        tl.store(targets, total.to(result.dtype.element_ty), inside)
