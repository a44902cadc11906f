"""A mixture of experts in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.norm_act.reference import materialize
from tgi_trtllm._embedded.kernels.operands import Gated


class Routing(NamedTuple):
    """[tokens, top_k] each."""

    experts: Tensor
    """-1 for padding tokens, which no expert computes."""
    weights: Tensor


def route(logits: Tensor, valid: Tensor, top_k: int, renormalize: bool) -> Routing:
    weights, experts = logits.float().softmax(dim=-1).topk(top_k, dim=-1)
    if renormalize:
        weights /= weights.sum(dim=-1, keepdim=True)
    return Routing(experts.masked_fill_(~valid[:, None], -1), weights)


def run_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    """The weighted sum of each token's SwiGLU experts. It waits for the device."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in routing.experts[routing.experts >= 0].unique().tolist():
        tokens, choices = (routing.experts == expert).nonzero(as_tuple=True)
        inner = materialize(Gated(functional.linear(x[tokens], gate_up[expert])))
        weights = routing.weights[tokens, choices, None]
        total.index_add_(0, tokens, functional.linear(inner, down[expert]) * weights)
    return total.to(x.dtype)
