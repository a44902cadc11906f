"""A mixture of experts on the GPU. The host never learns the routing, so a graph can record it."""

from bisect import bisect_right

from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.moe import gemv, grouped
from tgi_trtllm._embedded.kernels.moe.combine import combine
from tgi_trtllm._embedded.kernels.moe.reference import Experts, Routing
from tgi_trtllm._embedded.kernels.moe.routing import route, router_logits
from tgi_trtllm._embedded.kernels.moe.sizes import kernel_sizes
from tgi_trtllm._embedded.kernels.norm_act.triton import materialize
from tgi_trtllm._embedded.kernels.operands import Activations

__all__ = ["route", "router_logits", "run_experts"]


def run_experts(
    gpu: Gpu, x: Activations, routing: Routing, experts: Experts, add_to: Tensor | None = None
) -> Tensor:
    tokens, top_k = routing.experts.shape
    if level := bisect_right(kernel_sizes(len(experts.down), top_k), tokens):
        outputs = grouped.outputs(gpu, materialize(gpu, x), routing, experts, level - 1)
        return combine(gpu, outputs, routing, add_to)
    return gemv.run_experts(gpu, x, routing, experts, add_to)
