"""Puts our kernels in place of those of a model's modules that compute the same.

They take over only within `fusing`, so everywhere else a module is still transformers' own.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.moe import run_experts
from tgi_trtllm._embedded.kernels.moe.reference import Experts, Routing
from tgi_trtllm._embedded.kernels.moe.sizes import kernel_sizes
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Normed, Residual
from tgi_trtllm._embedded.kernels.rope import rotate
from tgi_trtllm._embedded.layers.mlp import DenseMlp
from tgi_trtllm._embedded.layers.moe import Router
from tgi_trtllm._embedded.models.transformers import equivalence
from tgi_trtllm._embedded.models.transformers.interface import setting
from tgi_trtllm._embedded.weights.formats.dense import DenseLinear

_ROPE = "apply_rotary_pos_emb"
_INNER_LINEARS = ("gate_proj", "up_proj"), ("gate_up_proj",)

_batch: ContextVar[Batch | None] = ContextVar("batch", default=None)


def fusing(batch: Batch | None) -> AbstractContextManager[None]:
    """None leaves every module to itself."""
    return setting(_batch, batch)


@dataclass(frozen=True)
class _Replacement:
    theirs: Callable[..., Any]
    ours: Callable[..., Any]
    """Takes the batch first. It returns None for arguments that it does not know."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        batch = _batch.get()
        result = None if batch is None or keywords else self.ours(batch, *args)
        return self.theirs(*args, **keywords) if result is None else result


class Fusion:
    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self.counts = Counter[str]()
        """Of each kind of module that was replaced."""
        self.kernel_sizes = set(DenseLinear.kernel_sizes)
        """Complete after one forward pass."""
        self._visit(model)
        for name in {type(module).__module__ for module in model.modules()}:
            namespace = vars(sys.modules[name]) if name in sys.modules else {}
            if callable(theirs := namespace.get(_ROPE)) and not isinstance(theirs, _Replacement):
                namespace[_ROPE] = _Replacement(theirs, MethodType(_rope, theirs))

    def _visit(self, module: Any, *, beside_experts: bool = False) -> None:
        if isinstance(module.forward, _Replacement):  # It is used in several places.
            return
        _skip_rope_update(module)
        kinds = {"linears": self._linear, "norms": self._norm, "MLPs": self._mlp}
        if beside_experts:
            kinds["routers"] = self._router
        if any(self._replace(module, kind, make(module)) for kind, make in kinds.items()):
            return
        children = list(module.children())
        experts = [self._replace(one, "expert layers", self._experts(one)) for one in children]
        for child in children:
            self._visit(child, beside_experts=any(experts))

    def _replace(self, module: Any, kind: str, ours: Callable[..., Any] | None) -> bool:
        if ours is not None:
            module.forward = _Replacement(module.forward, ours)
            self.counts[kind] += 1
        return ours is not None

    def _on_rows(self, function: Callable[[Tensor, Batch], Tensor]) -> Callable[..., Any]:
        def run(batch: Batch, x: Tensor) -> Tensor | None:
            if x.dtype != self._dtype or not x.numel():
                return None
            return function(_rows(x), batch).view(*x.shape[:-1], -1)

        return run

    def _is_plain(self, *weights: Tensor | None) -> bool:
        return all(w is None or (w.dtype == self._dtype and w.is_contiguous()) for w in weights)

    def _linear(self, module: Any) -> Callable[..., Any] | None:
        if type(module) is not torch.nn.Linear or "forward" in vars(module):
            return None
        if not self._is_plain(module.weight, module.bias):
            return None
        return self._on_rows(DenseLinear(module.weight, module.bias))

    def _norm(self, module: Any) -> Callable[..., Any] | None:
        if (norm := equivalence.as_norm(module)) is None or not self._is_plain(module.weight):
            return None
        return self._on_rows(lambda x, batch: materialize(batch.gpu, Normed(Residual(x), norm)))

    def _mlp(self, module: Any) -> Callable[..., Any] | None:
        for names in _INNER_LINEARS:
            if (glu := equivalence.mlp_glu(module, names)) and self._is_plain(*module.parameters()):
                gate_up = _merged([getattr(module, name).weight for name in names])
                down = DenseLinear(module.down_proj.weight)
                return self._on_rows(DenseMlp(DenseLinear(gate_up), down, glu).result)
        return None

    def _experts(self, module: Any) -> Callable[..., Any] | None:
        if not ((glu := equivalence.experts_glu(module)) and self._is_plain(*module.parameters())):
            return None
        experts = Experts(module.gate_up_proj, module.down_proj, glu)

        def run(batch: Batch, x: Tensor, chosen: Any, weights: Any) -> Tensor | None:
            if x.dtype != self._dtype or x.dim() != 2 or len(x) != len(batch.slots):
                return None
            routing = chosen
            if not (isinstance(routing, Routing) and weights is routing):
                is_padding = (batch.slots == batch.padding_slot)[:, None]
                chosen = chosen.masked_fill(is_padding, -1).int()
                routing = Routing(chosen.contiguous(), weights.float().contiguous())
            self.kernel_sizes.update(kernel_sizes(len(experts.down), routing.experts.shape[1]))
            return run_experts(batch.gpu, _rows(x), routing, experts)

        return run

    def _router(self, module: Any) -> Callable[..., Any] | None:
        if (gating := equivalence.as_gating(module)) is None:
            return None
        logits = module(module.weight.new_zeros(1, module.weight.shape[1], dtype=self._dtype))[0]
        dtype = logits.dtype if gating.choice_bias is None else torch.float32
        router = Router(module.weight.detach().to(dtype).contiguous(), gating)

        def run(batch: Batch, x: Tensor) -> tuple[None, Routing, Routing] | None:
            """Padding has no expert, which only our kernels understand. So the result is no tensor,
            and a model that does more with it than hand it to its experts fails the self-check."""
            if len(x := _rows(x)) != len(batch.slots):
                return None
            routing = router(x.to(dtype), batch)
            return None, routing, routing

        return run


def _rope(theirs: Callable[..., Any], batch: Batch, *args: Any) -> tuple[Tensor, ...] | None:
    if [x.dim() if isinstance(x, Tensor) else None for x in args] != [4, 4, 3, 3]:
        return None
    queries, keys, cos, sin = args
    tokens, size, width = len(batch.slots), queries.shape[-1], cos.shape[-1]
    shapes = [x[:, 0].shape for x in (queries, keys)], [cos.shape, sin.shape]
    if shapes != ([(1, tokens, size)] * 2, [(1, tokens, width)] * 2):
        return None
    if not equivalence.is_plain_rope(theirs, size, width):
        return None
    rotated = rotate(batch.gpu, queries[0].transpose(0, 1), keys[0].transpose(0, 1), cos[0], sin[0])
    return tuple(x.transpose(0, 1)[None] for x in rotated)


def _skip_rope_update(module: Any) -> None:
    """Dynamic RoPE and LongRoPE wait for the device to learn the longest position, which no CUDA
    graph can. The lengths at which they would change anything are not served."""
    if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
        module.forward = MethodType(inspect.unwrap(type(module).forward), module)


def _merged(weights: list[Tensor]) -> Tensor:
    """They become views of the result, so no memory is added."""
    merged = torch.cat(weights)
    for weight, part in zip(weights, merged.split([len(one) for one in weights]), strict=True):
        weight.data = part
    return merged


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()
