"""LoRA in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.lora.operands import NONE, Factors, Tiles
from tgi_trtllm._embedded.kernels.matmul.reference import dequantize
from tgi_trtllm._embedded.kernels.norm_act.reference import materialize
from tgi_trtllm._embedded.kernels.operands import Gated, Glu, Normed, Weight


def add_low_rank(
    y: Tensor,
    x: Tensor | Normed,
    factors: Factors,
    tiles: Tiles,
    *,
    glu: Glu | None = None,
    x_is_old: bool = False,
) -> Tensor:
    """Adds B A x to `y` and returns it, or returns the GLU of that sum, whose halves are then the
    two modules. If `y` has more rows, neighbours among them share one of `x`.

    `x_is_old` promises that the kernel before this one does not write `x`.
    """
    x = materialize(x)
    slots, rank = tiles.slots, factors.b.shape[-1]
    members = torch.zeros_like(slots) if tiles.members is None else tiles.members
    rows = torch.arange(len(y), device=y.device)[:, None] if tiles.rows is None else tiles.rows
    for slot, member in torch.stack([slots, members], dim=1)[slots != NONE].unique(dim=0).tolist():
        own = rows[(slots == slot) & (members == member)]
        own = own[own != NONE].long()
        a, b = (one[slot, member % one.shape[1]] for one in (factors.a, factors.b))
        shrunk = functional.linear(x[own // (len(y) // len(x))], a).split(rank, dim=1)
        modules = b.split(factors.widths)
        y[own] += torch.cat(list(map(functional.linear, shrunk, modules)), dim=1)
    return materialize(Gated(y, glu)) if glu else y


def project_experts(x: Tensor, experts: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """One of the experts' matmuls alone, so that an update can follow it. The result has a row for
    each of `experts`, and `x` has one for each of them or for each token."""
    experts = experts.flatten()
    y = x.new_zeros(len(experts), weight.shape[1])
    for expert in experts[experts >= 0].unique().tolist():
        (rows,) = (experts == expert).nonzero(as_tuple=True)
        own = dequantize(weight[expert], x.dtype), None if bias is None else bias[expert]
        y[rows] = functional.linear(x[rows // (len(y) // len(x))], *own)
    return y
