"""Tells from a module's results whether one of our kernels computes the same function.

Names prove nothing: a class called RMSNorm may add one to its weight, and an MLP may clamp. So a
module runs on the CPU in float32, with random weights in place of its own, on inputs that range
from far below any epsilon to far above any limit.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import Linear, Module

from tgi_trtllm._embedded.kernels.moe.reference import Gating, route
from tgi_trtllm._embedded.kernels.norm_act.reference import materialize, rms_norm
from tgi_trtllm._embedded.kernels.operands import Gated, Glu, Norm
from tgi_trtllm._embedded.kernels.rope.reference import rotate

_Choice = TypeVar("_Choice")

_TOLERANCE = 1e-5
"""Above float32's rounding, and below the difference between GELU and its tanh form."""
_ROWS, _HIDDEN, _INTERMEDIATE = 15, 24, 40
_GLUS: tuple[Glu, ...] = ("swiglu", "geglu")
_CHOICE_BIAS = "e_score_correction_bias"


def as_norm(module: Any) -> Norm | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (isinstance(eps, float) and _has_only(module, "weight") and module.weight.dim() == 1):
        return None
    x, weight = _inputs(len(module.weight)), _random(len(module.weight))
    offset = _first_alike(
        lambda: functional_call(module, {"weight": weight}, x[None])[0],
        lambda offset: rms_norm(x, Norm(weight + offset, eps)),
        (0, 1),
    )
    if offset is None:
        return None
    return Norm(1 + module.weight.float() if offset else module.weight.detach(), eps)


def mlp_glu(module: Any, inner: tuple[str, ...]) -> Glu | None:
    """`inner` names the linears that give the gates and then the ups."""
    names = (*inner, "down_proj")
    if not _has_only(module, *(f"{name}.weight" for name in names)):
        return None
    if any(type(getattr(module, name)) is not Linear for name in names):
        return None
    x, gate_up = _inputs(_HIDDEN), _random(2 * _INTERMEDIATE, _HIDDEN)
    down = _random(_HIDDEN, _INTERMEDIATE)
    parts = zip(names, (*gate_up.chunk(len(inner)), down), strict=True)
    weights = {f"{name}.weight": weight for name, weight in parts}
    return _first_alike(
        lambda: functional_call(module, weights, x[None])[0],
        lambda glu: materialize(Gated(x @ gate_up.T, glu)) @ down.T,
        _GLUS,
    )


def experts_glu(module: Any) -> Glu | None:
    """For a module of transformers' experts interface, whose flags say what it computes."""
    if not getattr(module, "has_gate", False) or not hasattr(module, "_apply_gate"):
        return None
    if getattr(module, "is_transposed", True) or getattr(module, "has_post_expert_norm", False):
        return None
    if {name for name, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return None
    gate_up = _inputs(module.gate_up_proj.shape[1])
    return _first_alike(
        lambda: module._apply_gate(gate_up.clone()),
        lambda glu: materialize(Gated(gate_up, glu)),
        _GLUS,
    )


def as_gating(module: Any) -> Gating | None:
    """For a router that returns its logits, and each token's weights and experts."""
    top_k, is_biased = getattr(module, "top_k", None), hasattr(module, _CHOICE_BIAS)
    names = ("weight", _CHOICE_BIAS) if is_biased else ("weight",)
    if not (isinstance(top_k, int) and _has_only(module, *names) and module.weight.dim() == 2):
        return None
    experts, hidden = module.weight.shape
    # Saturated scores would tie, so these inputs have a usual size.
    x, weight = _random(_ROWS, hidden), _random(experts, hidden) * hidden**-0.5
    tensors = dict(zip(names, (weight, _random(experts) / 20), strict=False))

    def gating(renormalize: bool, bias: Tensor | None, device: torch.device) -> Gating:
        scale = float(getattr(module, "routed_scaling_factor", 1))
        scales = None if scale == 1 else torch.full((experts,), scale, device=device)
        if bias is None:
            return Gating(top_k, renormalize, scales)
        groups = getattr(module, "num_group", 1), getattr(module, "topk_group", 1)
        return Gating(top_k, renormalize, scales, bias.float(), *groups)

    def by_expert(chosen: Tensor, weights: Tensor) -> Tensor:
        return torch.zeros(_ROWS, experts).scatter(1, chosen.long(), weights)

    def theirs() -> Tensor:
        _, weights, chosen = functional_call(module, tensors, x)
        return by_expert(chosen, weights)

    def ours(renormalize: bool) -> Tensor:
        candidate = gating(renormalize, tensors.get(_CHOICE_BIAS), x.device)
        return by_expert(*route(x @ weight.T, torch.zeros(_ROWS), -1, candidate))

    if (renormalize := _first_alike(theirs, ours, (True, False))) is None:
        return None
    return gating(renormalize, getattr(module, _CHOICE_BIAS, None), module.weight.device)


@cache
def is_plain_rope(function: Callable[..., Any], size: int, width: int) -> bool:
    """Whether an `apply_rotary_pos_emb` is `rotate`, for these heads and angles."""
    queries, keys = _random(_ROWS, 5, size).split((3, 2), dim=1)
    cos, sin = _random(2, _ROWS, width)

    def theirs() -> Tensor:
        heads = (x.transpose(0, 1)[None].clone() for x in (queries, keys))
        return torch.cat(function(*heads, cos[None], sin[None]), dim=1)[0].transpose(0, 1)

    def ours(_: bool) -> Tensor:
        return torch.cat(rotate(queries, keys, cos, sin), dim=1)

    return bool(_first_alike(theirs, ours, [True]))


def _first_alike(
    theirs: Callable[[], Tensor], ours: Callable[[_Choice], Tensor], choices: Iterable[_Choice]
) -> _Choice | None:
    try:
        expected = theirs()
        for choice in choices:
            actual = ours(choice)
            is_near = (actual - expected).norm(dim=-1) <= _TOLERANCE * expected.norm(dim=-1)
            if actual.shape == expected.shape and is_near.all():
                return choice
    except Exception:  # The code is not ours. What does not take these inputs is something else.
        pass
    return None


def _has_only(module: Module, *tensors: str) -> bool:
    """These tensors, and one input."""
    own = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    return own == set(tensors) and len(inspect.signature(module.forward).parameters) == 1


def _inputs(size: int) -> Tensor:
    return _random(_ROWS, size) * torch.logspace(-4, 3, _ROWS)[:, None]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
