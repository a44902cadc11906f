"""A mixture of experts in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.norm_act.reference import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Gated


class Routing(NamedTuple):
    """[tokens, top_k] each, best first."""

    experts: Tensor
    """int32. -1 for padding tokens, which no expert computes."""
    weights: Tensor
    """float32"""


def router_logits(x: Activations, weight: Tensor) -> Tensor:
    return functional.linear(materialize(x), weight)


def route(
    logits: Tensor, slots: Tensor, padding_slot: int, top_k: int, *, renormalize: bool
) -> Routing:
    """Softmax and top-k. Of equal logits, the first wins."""
    experts = logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
    weights = logits.float().softmax(dim=-1).gather(1, experts)
    if renormalize:
        weights /= weights.sum(dim=-1, keepdim=True)
    return Routing(experts.int().masked_fill_((slots == padding_slot)[:, None], -1), weights)


def add_experts(
    x: Activations, routing: Routing, gate_up: Tensor, down: Tensor, add_to: Tensor
) -> None:
    """Adds the weighted sum of each token's SwiGLU experts to `add_to`, which `x` may read."""
    x = materialize(x)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in routing.experts[routing.experts >= 0].unique().tolist():
        tokens, ranks = (routing.experts == expert).nonzero(as_tuple=True)
        inner = materialize(Gated(functional.linear(x[tokens], gate_up[expert])))
        weights = routing.weights[tokens, ranks, None]
        total.index_add_(0, tokens, functional.linear(inner, down[expert]) * weights)
    add_to += total
