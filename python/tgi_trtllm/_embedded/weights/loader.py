"""Makes layers' weights out of a checkpoint: merged, cut for this rank, and quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import Norm
from tgi_trtllm._embedded.parallel import ONE_RANK, Parallel
from tgi_trtllm._embedded.weights.formats.dense import DenseFormat, DenseLinear
from tgi_trtllm._embedded.weights.linear import Linear, LinearFormat, Quantizer, RowParallelLinear
from tgi_trtllm._embedded.weights.tensors import Part, Tensors, Unreadable, stack
from tgi_trtllm._errors import UserError

_ALL = slice(None)
_CACHE_SCALE_NAMES = (
    "{0}.{1}_scale",
    "{0}.{1}_proj.{1}_scale",
    "{0}.{1}_proj.output_scale",
    "{0}.kv_scale",
)


@dataclass(frozen=True)
class WeightLoader:
    """Modules are named as in the checkpoint, without `.weight`."""

    tensors: Tensors
    formats: Sequence[LinearFormat] = (DenseFormat(),)
    """A weight is read by the first that stores it."""
    quantize: Quantizer | None = None
    parallel: Parallel = ONE_RANK
    scales_cache: bool = False
    """Whether the KV cache is in FP8."""
    linear_types: set[type[Linear]] = field(default_factory=lambda: {DenseLinear})
    """Those that it has made."""

    def tensor(self, name: str, *shape: int, slices: tuple[slice, ...] = ()) -> Tensor:
        """In the activations' type, however it was saved."""
        return self._format(name).dequantize(self.tensors, Part(name, shape, slices))

    def norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.tensor(f"{name}.weight", size), eps)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """Whole on every rank."""
        return self.column_parallel({name: (outputs, _ALL)}, inputs, bias=bias)

    def column_parallel(
        self, modules: Mapping[str, tuple[int, slice]], inputs: int, *, bias: bool = False
    ) -> Linear:
        """Merges modules that read the same input. Each has its outputs, and this rank's share."""
        parts, biases = [], []
        for name, (outputs, share) in modules.items():
            parts.append(Part(f"{name}.weight", (outputs, inputs), (share,)))
            if bias:
                biases.append(self.tensor(f"{name}.bias", outputs, slices=(share,)))
        return self._load(parts, stack(biases) if bias else None)

    def row_parallel(
        self, name: str, outputs: int, inputs: int, share: slice, *, bias: bool = False
    ) -> Linear:
        """Reads the `share` of its inputs that a column-parallel layer leaves on this rank."""
        adds_bias = bias and self.parallel.rank == 0
        part = Part(f"{name}.weight", (outputs, inputs), (_ALL, share))
        shard = self._load([part], self.tensor(f"{name}.bias", outputs) if adds_bias else None)
        return shard if self.parallel.size == 1 else RowParallelLinear(shard, self.parallel)

    def experts(
        self, name: str, projections: Sequence[str], count: int, hidden: int, intermediate: int
    ) -> tuple[Tensor, Tensor]:
        """[experts, gate and up, hidden] and [experts, hidden, intermediate], with this rank's
        share of each expert. `projections` names the gate, up and down modules."""
        if self.quantize is not None:
            raise UserError(
                "The embedded engine cannot quantize a mixture of experts. Leave out --quantize."
            )
        share = self.parallel.share(name, intermediate)
        size, like = share.stop - share.start, self.tensors
        # Filled an expert at a time, so that neither host nor device holds a layer twice.
        gate_up = torch.empty(count, 2, size, hidden, dtype=like.dtype, device=like.device)
        down = gate_up.new_empty(count, hidden, size)
        is_fused = self.tensors.has(f"{name}.gate_up_proj")
        for expert in range(count):
            if is_fused:
                one, shape = slice(expert, expert + 1), (count, 2 * intermediate, hidden)
                for half, first in enumerate((share.start, intermediate + share.start)):
                    slices = one, slice(first, first + size)
                    gate_up[one, half] = self.tensor(f"{name}.gate_up_proj", *shape, slices=slices)
                shape = count, hidden, intermediate
                down[one] = self.tensor(f"{name}.down_proj", *shape, slices=(one, _ALL, share))
            else:
                *inner, outer = (f"{name}.{expert}.{module}.weight" for module in projections)
                for half, weight in enumerate(inner):
                    gate_up[expert, half] = self.tensor(
                        weight, intermediate, hidden, slices=(share,)
                    )
                down[expert] = self.tensor(outer, hidden, intermediate, slices=(_ALL, share))
        return gate_up.flatten(1, 2), down

    def cache_scale(self, attention: str, which: str) -> float:
        """The scale that the checkpoint calibrated for an FP8 cache of "k" or "v", or 1."""
        if not self.scales_cache:
            return 1.0
        for pattern in _CACHE_SCALE_NAMES:
            if (saved := self.tensors.find(name := pattern.format(attention, which))) is not None:
                scale = float(saved.float().max())
                if not 0 < scale < inf:
                    raise UserError(
                        f"The checkpoint's {name} is {scale}, so it was never calibrated. Quantize "
                        "the model again, or leave out --kv-cache-dtype."
                    )
                return scale
        return 1.0

    def _format(self, name: str) -> LinearFormat:
        if self.tensors.has(smoothing := name.removesuffix("weight") + "pre_quant_scale"):
            raise Unreadable(f"smooths its activations as it runs ({smoothing})")
        return next(format for format in self.formats if format.stores(self.tensors, name))

    def _load(self, parts: Sequence[Part], bias: Tensor | None) -> Linear:
        first, *others = formats = [self._format(part.name) for part in parts]
        # A quantizer's ignore list can leave one of the merged modules in another format.
        linear = first.load(self.tensors, parts, bias) if set(others) <= {first} else None
        if linear is None:
            pairs = zip(formats, parts, strict=True)
            linear = DenseLinear(stack([one.dequantize(self.tensors, p) for one, p in pairs]), bias)
        if self.quantize is not None and isinstance(linear, DenseLinear):
            linear = self.quantize(linear.weight, bias) or linear
        self.linear_types.add(type(linear))
        return linear
