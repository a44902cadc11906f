"""Room for adapters on the device, and the linear layer that applies them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.lora import add_low_rank
from tgi_trtllm._embedded.kernels.lora.operands import MIN_RANK, Factors, Tiles
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import (
    Activations,
    Gated,
    Glu,
    Normed,
    Residual,
    source_of,
)
from tgi_trtllm._embedded.weights.linear import Linear
from tgi_trtllm._embedded.weights.peft import SavedAdapter, Update
from tgi_trtllm._embedded.weights.tensors import ALL

_ALIGNMENT = 64
Reader = Callable[[SavedAdapter], Sequence[Update | None]]
"""Gives an adapter's update for each of the modules that a matmul merges."""
Kind = Literal["linears", "experts", "head"]
"""A step skips the last two, unless one of its adapters changes them."""


class Module(NamedTuple):
    names: Sequence[str]
    outputs: int
    share: slice = ALL
    """Those of its outputs that are meant."""


class HostAdapter(NamedTuple):
    values: Tensor
    """What a slot of the bank is to hold."""
    kinds: set[Kind]
    """Those of the weights that it changes."""


class _Site(NamedTuple):
    factors: Factors
    read: Reader
    kind: Kind


class LoraBank:
    """Layers reserve their room as they load. Each adapter slot is then one row of one tensor, so
    an adapter is swapped in by a single copy."""

    def __init__(
        self,
        slots: int,
        max_rank: int,
        device: torch.device,
        dtype: torch.dtype,
        targets: Collection[str],
    ) -> None:
        """`targets` are those of `OPTIONAL_LORA_TARGETS` that get room."""
        self.slots, self.max_rank, self.targets = slots, max_rank, targets
        self.values = torch.empty(slots, 0, dtype=dtype, device=device)
        self._sites: list[_Site] = []

    @property
    def has_experts(self) -> bool:
        return any(site.kind == "experts" for site in self._sites)

    @property
    def bytes(self) -> int:
        return self.slots * self._width() * self.values.itemsize

    def reserve(
        self,
        read: Reader,
        widths: list[int],
        inputs: int,
        *,
        members: tuple[int, int] = (1, 1),
        merged: int = 1,
        kind: Kind = "linears",
    ) -> Factors:
        """`members` is for A and for B. An update may have the rank of `merged` modules."""
        rank = max(1 << (merged * self.max_rank - 1).bit_length(), MIN_RANK)
        a = torch.empty(members[0], len(widths) * rank, inputs, device="meta")
        b = torch.empty(members[1], sum(widths), rank, device="meta")
        factors = Factors.of(a, b, widths, self.values.device)
        self._sites.append(_Site(factors, read, kind))
        return factors

    def linear(self, modules: Sequence[Module], inputs: int, share: slice = ALL) -> Factors:
        """This rank has `share` of the inputs."""

        def read(saved: SavedAdapter) -> list[Update | None]:
            updates = [(saved.linear(one.names, one.outputs, inputs), one) for one in modules]
            return [
                update and Update(update.a[:, share], update.b[one.share])
                for update, one in updates
            ]

        widths = [len(range(one.outputs)[one.share]) for one in modules]
        return self.reserve(read, widths, len(range(inputs)[share]))

    def allocate(self) -> None:
        """After the last `reserve`."""
        self.values = self.values.new_zeros(self.slots, self._width())
        for site, a, b in self._views(self.values):
            site.factors.a, site.factors.b = a, b

    def read(self, saved: SavedAdapter) -> HostAdapter:
        """Any thread may call this."""
        pinned, width = self.values.is_cuda, self.values.shape[1]
        values, kinds = torch.zeros(width, dtype=self.values.dtype, pin_memory=pinned), set[Kind]()
        for site, a, b in self._views(values):
            widths = site.factors.widths
            rooms = zip(a.chunk(len(widths), dim=1), b.split(widths, dim=1), strict=True)
            for update, (a_room, b_room) in zip(site.read(saved), rooms, strict=True):
                if update is not None:
                    rank = update.b.shape[-1]
                    a_room[:, :rank], b_room[..., :rank] = update
                    kinds.add(site.kind)
            if not (a.isfinite().all() and b.isfinite().all()):
                raise saved.refusal(f"has weights that are not finite in {values.dtype}")
        saved.check_all_used()
        return HostAdapter(values, kinds)

    def _width(self) -> int:
        return sum(_room(site.factors.a) + _room(site.factors.b) for site in self._sites)

    def _views(self, values: Tensor) -> Iterator[tuple[_Site, Tensor, Tensor]]:
        start = 0
        for site in self._sites:
            views = []
            for factor in (site.factors.a, site.factors.b):
                shape = factor.shape[-3:]
                views.append(values[..., start : start + shape.numel()].unflatten(-1, shape))
                start += _room(factor)
            yield site, views[0], views[1]


def _room(factor: Tensor) -> int:
    return -(-factor.shape[-3:].numel() // _ALIGNMENT) * _ALIGNMENT


def adapt(y: Tensor, x: Activations, factors: Factors | None, batch: Batch) -> Tensor:
    """Adds the batch's adapters to a product that no `Linear` made."""
    if factors is None or batch.adapters is None:
        return y
    return add_low_rank(batch.gpu, y, _without_glu(x, batch), factors, batch.adapters.tiles)


@dataclass(frozen=True)
class LoraLinear(Linear):
    """A batch without adapters runs just as the base layer would."""

    base: Linear
    factors: Factors

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        if batch.adapters is None:
            return self.base(x, batch)
        return self._product(x, None, batch.adapters.tiles, batch)

    def gated(self, x: Activations, glu: Glu, batch: Batch) -> Activations:
        if batch.adapters is None:
            return self.base.gated(x, glu, batch)
        return self._product(x, glu, batch.adapters.tiles, batch)

    def add_to(self, stream: Residual, x: Activations, batch: Batch) -> None:
        if batch.adapters is None:
            self.base.add_to(stream, x, batch)
            return
        x = materialize(batch.gpu, x)
        self.base.add_to(stream, x, batch)
        y = stream.value if stream.pending is None else stream.pending
        add_low_rank(batch.gpu, y, x, self.factors, batch.adapters.tiles, x_is_old=_is_old(x))

    def _product(self, x: Activations, glu: Glu | None, tiles: Tiles, batch: Batch) -> Tensor:
        x = _without_glu(x, batch)
        is_old = _is_old(x)
        y = self.base(x, batch)
        return add_low_rank(batch.gpu, y, x, self.factors, tiles, glu=glu, x_is_old=is_old)


def _without_glu(x: Activations, batch: Batch) -> Tensor | Normed:
    return materialize(batch.gpu, x) if isinstance(x, Gated) else x


def _is_old(x: Tensor | Normed) -> bool:
    """Whether `x` is sure to be complete before the base layer's last kernel starts. That holds for
    a GEMV, which is ours, but cuBLAS may release the next kernel at any time."""
    return len(source_of(x)) == 1 and not (isinstance(x, Normed) and x.stream.pending is not None)
