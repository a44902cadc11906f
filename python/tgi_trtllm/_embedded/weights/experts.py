"""Reads a layer's experts in any of the layouts that checkpoints have. Every rank gets a share of
each expert's intermediate channels."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.moe.reference import Experts
from tgi_trtllm._embedded.kernels.operands import Glu, Weight
from tgi_trtllm._embedded.parallel import scaled, shifted
from tgi_trtllm._embedded.weights.blocks import concatenate, cut, kind_of, with_height
from tgi_trtllm._embedded.weights.formats.fp4 import read_gpt_oss
from tgi_trtllm._embedded.weights.formats.random import random_weight
from tgi_trtllm._embedded.weights.loader import WeightLoader
from tgi_trtllm._embedded.weights.mixed_experts import Bank, MixedExperts, MixedStack
from tgi_trtllm._embedded.weights.tensors import ALL, Part


class ExpertNames(NamedTuple):
    """Within a block."""

    router: str = "mlp.gate"
    experts: str = "mlp.experts"
    stacked: tuple[str, str] = ("gate_up_proj", "down_proj")
    """The tensors that have all experts."""
    separate: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """Each expert's modules, if it has its own."""
    interleaved: bool = False
    """gpt-oss's layout: there are biases, and in a stack gates and ups alternate and inputs come
    first."""


@dataclass(frozen=True)
class ExpertReader:
    weights: WeightLoader
    count: int
    hidden: int
    intermediate: int

    @property
    def share(self) -> slice:
        return self.weights.parallel.channels(self.intermediate)

    def read(self, block: str, names: Sequence[ExpertNames], glu: Glu) -> Experts | MixedExperts:
        """Quantizers rename only some of a family's modules, so any of `names` may have each."""
        tensors, usual = self.weights.tensors, names[0]
        for place, modules in product(names, repeat=2):
            prefix = f"{block}.{place.experts}"
            if tensors.has_weight(f"{prefix}.0.{modules.separate[0]}"):
                return self._separate(prefix, modules, glu)

        def is_saved(one: ExpertNames) -> bool:
            name = f"{block}.{one.experts}.{one.stacked[0]}"
            return tensors.has(name) or tensors.has(f"{name}_packed")

        stacked = next(filter(is_saved, names), usual)
        read = self._interleaved if stacked.interleaved else self._stacked
        return read(f"{block}.{stacked.experts}", stacked, glu)

    def with_shared(self, experts: Experts | MixedExperts, module: str) -> Experts | None:
        """With the MLP of this name as the last expert. None if it was saved in another format."""
        shared = self._join([self._modules(module, ExpertNames())], experts.glu)
        if isinstance(experts, MixedExperts) or isinstance(shared, MixedExperts):
            return None
        pairs = (experts.gate_up, shared.gate_up), (experts.down, shared.down)
        if not all(map(_are_alike, pairs)):
            return None
        gate_up, down = (concatenate(pair, axis=0) for pair in pairs)
        return Experts(gate_up, down, experts.glu)

    def _separate(self, prefix: str, names: ExpertNames, glu: Glu) -> Experts | MixedExperts:
        weights, modules = self.weights, [f"{prefix}.{expert}" for expert in range(self.count)]
        experts = self._join([self._modules(module, names) for module in modules], glu)
        if not names.interleaved:
            return experts

        def biases(name: str, size: int, share: slice) -> Tensor:
            each = (weights.tensor(f"{one}.{name}.bias", size, slices=(share,)) for one in modules)
            return torch.stack(list(each))

        *halves, down = names.separate
        inner = torch.cat([biases(half, self.intermediate, self.share) for half in halves], dim=1)
        outer = self._on_one_rank(biases(down, self.hidden, ALL))
        return replace(experts, gate_up_bias=inner, down_bias=outer)

    def _modules(self, mlp: str, names: ExpertNames) -> list[Weight]:
        """Its gate, up and down."""
        sides, (*halves, down) = (self.intermediate, self.hidden), names.separate
        parts = [Part(f"{mlp}.{half}.weight", sides, (self.share,)) for half in halves]
        parts.append(Part(f"{mlp}.{down}.weight", sides[::-1], (ALL, self.share)))
        return [self.weights.as_saved([part]) for part in parts]

    def _join(self, experts: Sequence[Sequence[Weight]], glu: Glu) -> Experts | MixedExperts:
        gates, ups, downs = zip(*experts, strict=True)
        if _are_alike(gates + ups) and _are_alike(downs):
            inner = list(chain.from_iterable(zip(gates, ups, strict=True)))
            return Experts(self._stack(inner, len(experts)), self._stack(downs, len(experts)), glu)
        gate_up = MixedStack((self._banks(gates), self._banks(ups)))
        return MixedExperts(gate_up, MixedStack((self._banks(downs),)), glu)

    def _banks(self, weights: Sequence[Weight]) -> tuple[Bank, ...]:
        members, device = defaultdict(list), self.weights.tensors.device
        for expert, weight in enumerate(weights):
            members[kind_of(weight)].append(expert)
        return tuple(
            Bank.of(self._stack([weights[one] for one in own], len(own)), own, len(weights), device)
            for own in members.values()
        )

    def _stack(self, matrices: Sequence[Weight], experts: int) -> Weight:
        joined, split = concatenate(matrices), partial(torch.unflatten, dim=0, sizes=(experts, -1))
        return self._quantized(split(joined) if isinstance(joined, Tensor) else joined.map(split))

    def _stacked(self, prefix: str, names: ExpertNames, glu: Glu) -> Experts:
        gate_up, down = (f"{prefix}.{name}" for name in names.stacked)
        weights, share = self.weights, self.share
        if self._has_inputs_first(gate_up, down):
            weights = replace(weights, tensors=weights.tensors.transposed(prefix))
        halves = [share, shifted(share, self.intermediate)] if weights.parallel.size > 1 else [ALL]
        shape = self.count, 2 * self.intermediate, self.hidden
        inner = weights.as_saved([Part(gate_up, shape, (ALL, half)) for half in halves])
        shape = self.count, self.hidden, self.intermediate
        outer = weights.as_saved([Part(down, shape, (ALL, ALL, share))])
        return Experts(self._quantized(inner), self._quantized(outer), glu)

    def _has_inputs_first(self, gate_up: str, down: str) -> bool:
        """As Qwen3-VL's stacks are published."""
        shapes = [
            one.shape[1:]
            for one in map(self.weights.tensors.find, (gate_up, down))
            if one is not None
        ]
        return shapes == [(self.hidden, 2 * self.intermediate), (self.intermediate, self.hidden)]

    def _interleaved(self, prefix: str, names: ExpertNames, glu: Glu) -> Experts:
        weights, count, hidden, size = self.weights, self.count, self.hidden, self.intermediate
        tensors, (gate_up, down) = weights.tensors, (f"{prefix}.{name}" for name in names.stacked)
        is_random = tensors.saved is None
        packed = weights.mxfp4_experts if is_random else tensors.has(f"{gate_up}_blocks")
        transposed = replace(weights, tensors=tensors.transposed(prefix))
        share, pairs = self.share, scaled(self.share, 2)

        def read(name: str, outputs: int, inputs: int, rows: slice, columns: slice) -> Weight:
            shape, slices = (count, outputs, inputs), (ALL, rows, columns)
            if not packed:
                return self._quantized(transposed.as_saved([Part(name, shape, slices)]))
            reader = partial(random_weight, encoding="mxfp4") if is_random else read_gpt_oss
            return cut(reader(tensors, name, shape), slices).map(tensors.to_device)

        inner = read(gate_up, 2 * size, hidden, pairs, ALL)
        return Experts(
            _gates_first(inner)
            if isinstance(inner, Tensor)
            else with_height(inner, 1).map(_gates_first),
            read(down, hidden, size, ALL, share),
            glu,
            _gates_first(weights.tensor(f"{gate_up}_bias", count, 2 * size, slices=(ALL, pairs))),
            self._on_one_rank(weights.tensor(f"{down}_bias", count, hidden)),
        )

    def _on_one_rank(self, bias: Tensor) -> Tensor:
        return bias if self.weights.parallel.rank == 0 else torch.zeros_like(bias)

    def _quantized(self, weight: Weight) -> Weight:
        quantize = self.weights.quantize
        return quantize.experts(weight) if quantize and isinstance(weight, Tensor) else weight


def _are_alike(weights: Sequence[Weight]) -> bool:
    return len(set(map(kind_of, weights))) == 1


def _gates_first(rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 1, (-1, 2)).transpose(1, 2).flatten(1, 2).contiguous()
