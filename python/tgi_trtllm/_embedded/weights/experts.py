"""Reads a layer's experts in any of the layouts that checkpoints have. Every rank gets a share of
each expert's intermediate channels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.matmul.reference import dequantize
from tgi_trtllm._embedded.kernels.moe.reference import Experts
from tgi_trtllm._embedded.kernels.operands import BlockScaled, Glu, Weight
from tgi_trtllm._embedded.parallel import scaled, shifted
from tgi_trtllm._embedded.weights.blocks import cut, join
from tgi_trtllm._embedded.weights.formats.fp4 import read_gpt_oss
from tgi_trtllm._embedded.weights.formats.random import random_weight
from tgi_trtllm._embedded.weights.loader import WeightLoader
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
    """gpt-oss's layout: gates and ups alternate, there are biases, and dense inputs come first."""


@dataclass(frozen=True)
class ExpertReader:
    weights: WeightLoader
    count: int
    hidden: int
    intermediate: int

    @property
    def share(self) -> slice:
        return self.weights.parallel.channels(self.intermediate)

    def read(self, block: str, names: ExpertNames, glu: Glu) -> Experts:
        prefix, tensors = f"{block}.{names.experts}", self.weights.tensors
        gate_up, down = (f"{prefix}.{name}" for name in names.stacked)
        if names.interleaved:
            return self._interleaved(gate_up, down, glu)
        if self._has_inputs_first(gate_up, down):
            return self._transposed(prefix).read(block, names, glu)
        share = self.share
        if tensors.saved is None or tensors.has(gate_up):
            ups = shifted(share, self.intermediate)
            halves = [share, ups] if self.weights.parallel.size > 1 else [ALL]
            shape = self.count, 2 * self.intermediate, self.hidden
            inner = [[Part(gate_up, shape, (ALL, half)) for half in halves]]
            outer = [[Part(down, (self.count, self.hidden, self.intermediate), (ALL, ALL, share))]]
        else:
            inner, outer, sides = [], [], (self.intermediate, self.hidden)
            for expert in range(self.count):
                *first, last = (f"{prefix}.{expert}.{name}.weight" for name in names.separate)
                inner.append([Part(name, sides, (share,)) for name in first])
                outer.append([Part(last, sides[::-1], (ALL, share))])
        return Experts(self._stack(inner), self._stack(outer), glu)

    def with_shared(self, experts: Experts, module: str) -> Experts | None:
        """With the MLP of this name as the last expert. None if it was saved in another format."""
        share, sides = self.share, (self.intermediate, self.hidden)
        inner = [Part(f"{module}.{half}_proj.weight", sides, (share,)) for half in ("gate", "up")]
        outer = [Part(f"{module}.down_proj.weight", sides[::-1], (ALL, share))]
        gate_up = _append(experts.gate_up, self._stack([inner]))
        down = _append(experts.down, self._stack([outer]))
        return None if gate_up is None or down is None else Experts(gate_up, down, experts.glu)

    def _has_inputs_first(self, gate_up: str, down: str) -> bool:
        """As Qwen3-VL's stacks are published."""
        shapes = [
            one.shape[1:]
            for one in map(self.weights.tensors.find, (gate_up, down))
            if one is not None
        ]
        return shapes == [(self.hidden, 2 * self.intermediate), (self.intermediate, self.hidden)]

    def _transposed(self, prefix: str) -> "ExpertReader":
        """Reads this module's stacks, and their scales, the other way round."""
        tensors, turned = self.weights.tensors, {}
        for name in (f"{prefix}.{last}" for last in tensors.of_module(prefix)):
            if (saved := tensors.find(name)) is not None:
                turned[name] = saved.mT if saved.dim() == 3 else saved
        return replace(self, weights=replace(self.weights, tensors=replace(tensors, saved=turned)))

    def _stack(self, experts: Sequence[Sequence[Part]]) -> Weight:
        """Takes each expert's parts, or one entry for all."""
        weights = [self.weights.as_saved(parts) for parts in experts]
        if len(weights[0].shape) == 3:
            return self._quantized(weights[0])
        small = [weight for weight in weights if isinstance(weight, BlockScaled)]
        if len(small) == len(weights) and (stacked := join([one[None] for one in small], axis=0)):
            return stacked
        # A quantizer may have left some experts as they were.
        dtype = self.weights.tensors.dtype
        return self._quantized(torch.stack([dequantize(weight, dtype) for weight in weights]))

    def _quantized(self, weight: Weight) -> Weight:
        quantize = self.weights.quantize
        return quantize.experts(weight) if quantize and isinstance(weight, Tensor) else weight

    def _interleaved(self, gate_up: str, down: str, glu: Glu) -> Experts:
        weights, count, hidden, size = self.weights, self.count, self.hidden, self.intermediate
        tensors = weights.tensors
        is_random = tensors.saved is None
        packed = weights.mxfp4_experts if is_random else tensors.has(f"{gate_up}_blocks")
        share, pairs = self.share, scaled(self.share, 2)

        def read(name: str, outputs: int, inputs: int, rows: slice, columns: slice) -> Weight:
            if not packed:
                saved = weights.tensor(name, count, inputs, outputs, slices=(ALL, columns, rows))
                return self._quantized(saved.mT.contiguous())
            reader = partial(random_weight, encoding="mxfp4") if is_random else read_gpt_oss
            whole = reader(tensors, name, (count, outputs, inputs))
            return cut(whole, (ALL, rows, columns)).map(tensors.to_device)

        inner = read(gate_up, 2 * size, hidden, pairs, ALL)
        down_bias = weights.tensor(f"{down}_bias", count, hidden)
        return Experts(
            _gates_first(inner) if isinstance(inner, Tensor) else inner.map(_gates_first),
            read(down, hidden, size, ALL, share),
            glu,
            _gates_first(weights.tensor(f"{gate_up}_bias", count, 2 * size, slices=(ALL, pairs))),
            down_bias if weights.parallel.rank == 0 else torch.zeros_like(down_bias),
        )


def _append(experts: Weight, more: Weight) -> Weight | None:
    if isinstance(experts, Tensor):
        return torch.cat([experts, more]) if isinstance(more, Tensor) else None
    return None if isinstance(more, Tensor) else join([experts, more], axis=0)


def _gates_first(rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 1, (-1, 2)).transpose(1, 2).flatten(1, 2).contiguous()
