"""Makes layers' weights out of a checkpoint: merged, cut for this rank, and quantized."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.lora.operands import Factors
from tgi_trtllm._embedded.kernels.operands import Norm, Weight
from tgi_trtllm._embedded.parallel import ONE_RANK, Parallel
from tgi_trtllm._embedded.weights.formats.dense import DenseFormat, DenseLinear
from tgi_trtllm._embedded.weights.formats.scaled import BlockScaledLinear
from tgi_trtllm._embedded.weights.linear import (
    JoinedLinear,
    Linear,
    LinearFormat,
    Quantizer,
    RowParallelLinear,
)
from tgi_trtllm._embedded.weights.lora import LoraBank, LoraLinear, Module
from tgi_trtllm._embedded.weights.tensors import ALL, Part, Tensors, Unreadable, stack
from tgi_trtllm._embedded.weights.vocabulary import Embedding, Vocabulary
from tgi_trtllm._errors import UserError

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
    mxfp4_experts: bool = False
    """Whether the config says that it has them."""
    lora: LoraBank | None = None
    linear_types: set[type[Linear]] = field(default_factory=lambda: {DenseLinear})
    """Those that it has made."""

    def tensor(self, name: str, *shape: int, slices: tuple[slice, ...] = ()) -> Tensor:
        """In the activations' type, however it was saved."""
        format = DenseFormat() if self.tensors.saved is None else self._format(name)
        return format.dequantize(self.tensors, Part(name, shape, slices))

    def exact(self, name: str, *shape: int, slices: tuple[slice, ...] = ()) -> Tensor:
        """In float32, for a small tensor that must not be rounded to the activations' type."""
        wide = replace(self, tensors=replace(self.tensors, dtype=torch.float32))
        return wide.tensor(name, *shape, slices=slices)

    def norm(self, name: str, size: int, eps: float, *, zero_centred: bool = False) -> Norm:
        """A zero-centred norm multiplies by one plus its weight."""
        if zero_centred:
            return Norm(1 + self.exact(f"{name}.weight", size), eps)
        return Norm(self.tensor(f"{name}.weight", size), eps)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        """Whole on every rank."""
        return self.column_parallel([(name, outputs, ALL)], inputs, bias=bias)

    def column_parallel(
        self, modules: Sequence[tuple[str, int, slice]], inputs: int, *, bias: bool = False
    ) -> Linear:
        """Merges modules that read the same input: each one's name, outputs, and share of them."""
        parts, biases = [], []
        for name, outputs, share in modules:
            parts.append(Part(f"{name}.weight", (outputs, inputs), (share,)))
            if bias:
                biases.append(self.tensor(f"{name}.bias", outputs, slices=(share,)))
        return self.adapted(self._load(parts, stack(biases) if bias else None), modules, inputs)

    def row_parallel(
        self, name: str, outputs: int, inputs: int, share: slice, *, bias: bool = False
    ) -> Linear:
        """Reads the `share` of its inputs that a column-parallel layer leaves on this rank."""
        adds_bias = bias and self.parallel.rank == 0
        part = Part(f"{name}.weight", (outputs, inputs), (ALL, share))
        shard = self._load([part], self.tensor(f"{name}.bias", outputs) if adds_bias else None)
        shard = self.adapted(shard, [(name, outputs, ALL)], inputs, share)
        return RowParallelLinear(shard, self.parallel) if self.parallel.is_split else shard

    def adapted(
        self,
        linear: Linear,
        modules: Sequence[tuple[str, int, slice]],
        inputs: int,
        columns: slice = ALL,
    ) -> Linear:
        """With room for adapters, if the engine serves any. It reads these of the inputs."""
        if self.lora is None:
            return linear
        merged = [Module([name], outputs, share) for name, outputs, share in modules]
        return LoraLinear(linear, self.lora.linear(merged, inputs, columns))

    def factors(self, names: Sequence[str], outputs: int, inputs: int) -> Factors | None:
        """The same, for a module that is not a `Linear` here."""
        return self.lora.linear([Module(names, outputs)], inputs) if self.lora else None

    def embedding(self, name: str, vocabulary: Vocabulary, size: int) -> Embedding:
        """Or a head's weight. It stays as it was saved: more rounding would land on the logits."""
        part = Part(f"{name}.weight", (vocabulary.size, size), (vocabulary.share,))
        table = self.tensors.read(part) if self.tensors.saved is None else self.as_saved([part])
        return Embedding(table, vocabulary, self.tensors.dtype)

    def head(self, embedding: Embedding) -> Linear:
        table = embedding.table
        shard = DenseLinear(table) if isinstance(table, Tensor) else BlockScaledLinear(table, None)
        self.linear_types.add(type(shard))
        return embedding.vocabulary.head(shard)

    def as_saved(self, parts: Sequence[Part]) -> Weight:
        """The parts joined by rows, and still quantized if they can be."""
        first, *others = formats = [self._format(part.name) for part in parts]
        if set(others) <= {first} and (scaled := first.block_scaled(self.tensors, parts)):
            return scaled
        return self._dense(formats, parts)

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
        if linear is None and len(parts) > 1 and any(map(self._stays_quantized, parts)):
            rows = [len(range(part.shape[0])[part.slices[0]]) for part in parts]
            biases = [None] * len(parts) if bias is None else map(Tensor.clone, bias.split(rows))
            return JoinedLinear(tuple(map(self._load, ([part] for part in parts), biases)))
        if linear is None:
            linear = DenseLinear(self._dense(formats, parts), bias)
        if self.quantize is not None and isinstance(linear, DenseLinear):
            linear = self.quantize.linear(linear.weight, bias) or linear
        self.linear_types.add(type(linear))
        return linear

    def _stays_quantized(self, part: Part) -> bool:
        return self._format(part.name).block_scaled(self.tensors, [part]) is not None

    def _dense(self, formats: Sequence[LinearFormat], parts: Sequence[Part]) -> Tensor:
        pairs = zip(formats, parts, strict=True)
        return stack([format.dequantize(self.tensors, part) for format, part in pairs], dim=-2)
