"""A mixture of experts on the GPU. The host never learns the routing, so a graph can record it."""

from bisect import bisect_right

from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.moe import gemv, grouped
from tgi_trtllm._embedded.kernels.moe.reference import Routing
from tgi_trtllm._embedded.kernels.moe.routing import route, router_logits
from tgi_trtllm._embedded.kernels.moe.sizes import kernel_sizes
from tgi_trtllm._embedded.kernels.norm_act.triton import materialize
from tgi_trtllm._embedded.kernels.operands import Activations

__all__ = ["add_experts", "route", "router_logits"]


def add_experts(
    gpu: Gpu, x: Activations, routing: Routing, gate_up: Tensor, down: Tensor, add_to: Tensor
) -> None:
    tokens, top_k = routing.experts.shape
    if level := bisect_right(kernel_sizes(len(down), top_k), tokens):
        grouped.add_experts(gpu, materialize(gpu, x), routing, gate_up, down, add_to, level - 1)
    else:
        gemv.add_experts(gpu, x, routing, gate_up, down, add_to)
