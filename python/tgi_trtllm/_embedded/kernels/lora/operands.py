"""Adapters' weights on the device, and which rows of a batch use which."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

NONE = -1
"""In place of a row or an adapter slot."""
COLUMNS = 128
"""Outputs in a column tile."""
MIN_RANK = 16
"""Tensor cores need it, so smaller ranks are padded."""
SMALL_TILE, LARGE_TILE = 16, 64
MAX_SMALL_ROWS = 256
MAX_UNGROUPED = 32
"""So few assignments seldom share an expert."""


def tile_size(rows: int) -> int:
    return SMALL_TILE if rows <= MAX_SMALL_ROWS else LARGE_TILE


def projection_sizes(top_k: int) -> tuple[int, int]:
    """The batch sizes, in tokens, from which `project_experts` takes another kernel."""
    return MAX_UNGROUPED // top_k + 1, MAX_SMALL_ROWS + 1


@dataclass(slots=True)
class Factors:
    """Every adapter slot's update to one matmul, which may merge several modules.

    The members are experts or heads. If there is only one, all of them share it. Ranks are padded
    with zeros to a power of two.
    """

    a: Tensor
    """[slots, members, modules * rank, inputs]"""
    b: Tensor
    """[slots, members, outputs, rank], with the adapter's scale."""
    widths: list[int]
    """Each module's outputs."""
    column_tiles: Tensor
    """int32 [tiles, 3]: the module, the first output, and the end of the module's outputs."""

    @staticmethod
    def of(a: Tensor, b: Tensor, widths: list[int], device: torch.device) -> "Factors":
        tiles, end = [], 0
        for module, width in enumerate(widths):
            start, end = end, end + width
            tiles += [(module, first, end) for first in range(start, end, COLUMNS)]
        return Factors(a, b, widths, torch.tensor(tiles, dtype=torch.int32, device=device))


class Tiles(NamedTuple):
    """Rows that share their weights."""

    slots: Tensor
    """[tiles]. `NONE` is the base model."""
    rows: Tensor | None
    """[tiles, tile size], each padded at its end with `NONE`. Without it, a tile is one row."""
    members: Tensor | None = None
    """[tiles]"""


@dataclass
class BatchAdapters:
    tiles: Tiles
    """They cover every token that is not padding."""
    slots: Tensor
    """Each token's adapter slot."""
    on_experts: bool
    """Whether any of these adapters changes experts."""
    head_rows: dict[int, Tensor] = field(default_factory=dict)
    """For each adapter slot that changes the head: which of the head's input rows are its own."""
    _derived: dict[tuple[str, int], Tiles] = field(default_factory=dict)

    def by_head(self, heads: int) -> Tiles:
        """For rows that are [heads, tokens]."""
        if (key := ("heads", heads)) not in self._derived:
            slots, rows, _ = self.tiles
            members = torch.arange(heads, dtype=slots.dtype, device=slots.device)
            if rows is not None:
                shifted = rows + members[:, None, None] * len(self.slots)
                rows = shifted.masked_fill_(rows == NONE, NONE).flatten(0, 1)
            self._derived[key] = Tiles(slots.repeat(heads), rows, _each(members, len(slots)))
        return self._derived[key]

    def by_assignment(self, experts: Tensor) -> Tiles:
        """For a row for each of `experts`, which is [tokens, top_k]."""
        if (key := ("assignments", experts.shape[1])) not in self._derived:
            self._derived[key] = Tiles(_each(self.slots, experts.shape[1]), None)
        return self._derived[key]._replace(members=experts.flatten())


def _each(values: Tensor, times: int) -> Tensor:
    return values[:, None].repeat(1, times).flatten()
