"""A mixture of experts in plain PyTorch."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.matmul.reference import dequantize
from tgi_trtllm._embedded.kernels.norm_act.reference import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Gated, Glu, Weight

SHARED_LOGITS = 8
"""Copies of a shared expert's. cuBLAS is several times slower on rows that are not aligned."""


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Weight
    """[experts, gates and then ups, hidden size]"""
    down: Weight
    """[experts, hidden size, intermediate size]"""
    glu: Glu = "swiglu"
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Gating:
    """How a token's logits choose its experts and weigh them."""

    top_k: int
    renormalize: bool = True
    """Whether the weights of a token's experts are made to sum to one."""
    scales: Tensor | None = None
    """float32 [experts]: multiplies the weights last."""
    choice_bias: Tensor | None = None
    """float32 [experts]. With it, weights are sigmoids, and it is added to them only to choose.
    Without it, they are a softmax."""
    groups: int = 1
    top_groups: int = 1
    """Sigmoids choose only within this many groups: those whose two best experts are best."""
    shared: Literal["plain", "gated"] | None = None
    """Whether every token also gets the last expert, after its `top_k`. If gated, the last
    `SHARED_LOGITS` are that expert's, and their sigmoid the weight. If plain, the weight is one."""


class Routing(NamedTuple):
    """[tokens, top_k] each, best first."""

    experts: Tensor
    """int32. -1 for padding tokens, which no expert computes."""
    weights: Tensor
    """float32"""


def router_logits(x: Activations, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(materialize(x), weight, bias)


def route(logits: Tensor, slots: Tensor, padding_slot: int, gating: Gating) -> Routing:
    """Of equal scores, the first wins."""
    shares = torch.ones_like(logits[:, :1], dtype=torch.float32)
    if gating.shared == "gated":
        logits, shares = logits[:, :-SHARED_LOGITS], logits[:, -1:].float().sigmoid()
    if gating.choice_bias is None:
        scores, weights = logits, logits.float().softmax(dim=-1)
    else:
        weights = logits.float().sigmoid()
        scores = (weights + gating.choice_bias).unflatten(1, (gating.groups, -1))
        if gating.top_groups < gating.groups:
            left_out = _ranking(scores.topk(2).values.sum(dim=-1))[:, gating.top_groups :]
            scores[torch.arange(len(scores))[:, None], left_out] = -torch.inf
        scores = scores.flatten(1)
    experts = _ranking(scores)[:, : gating.top_k]
    weights = weights.gather(1, experts)
    if gating.renormalize:
        weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
    if gating.scales is not None:
        weights *= gating.scales[experts]
    if gating.shared:
        experts = functional.pad(experts, (0, 1), value=logits.shape[1])
        weights = torch.cat([weights, shares], dim=1)
    return Routing(experts.int().masked_fill_((slots == padding_slot)[:, None], -1), weights)


def _ranking(scores: Tensor) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)


def run_experts(
    x: Activations, routing: Routing, experts: Experts, add_to: Tensor | None = None
) -> Tensor:
    """The weighted sum of each token's experts. `add_to` receives it, and `x` may read that."""
    x = materialize(x)

    def project(x: Tensor, weight: Weight, bias: Tensor | None, expert: int) -> Tensor:
        own_bias = None if bias is None else bias[expert]
        return functional.linear(x, dequantize(weight[expert], x.dtype), own_bias)

    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in routing.experts[routing.experts >= 0].unique().tolist():
        tokens, ranks = (routing.experts == expert).nonzero(as_tuple=True)
        gate_up = project(x[tokens], experts.gate_up, experts.gate_up_bias, expert)
        inner = materialize(Gated(gate_up, experts.glu))
        outputs = project(inner, experts.down, experts.down_bias, expert)
        total.index_add_(0, tokens, outputs * routing.weights[tokens, ranks, None])
    return total.to(x.dtype) if add_to is None else add_to.add_(total)
