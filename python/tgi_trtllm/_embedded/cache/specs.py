"""What each layer keeps between steps, and how layers are grouped to share one pool of pages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import lcm, prod
from typing import NamedTuple

PAGE_SIZE = 16
"""Tokens in one page of the KV cache: the unit of allocation and of prefix reuse."""
_MAX_GROUPS = 12
"""Each group costs the scheduler a block table for every sequence."""
_TYPICAL_LENGTH = 4096
"""Layers are grouped so that a sequence of this length takes the least memory."""


@dataclass(frozen=True)
class Paged:
    """One entry for each token."""

    entry: tuple[int, ...]
    """For attention: 2 (a key and a value), KV heads, and the head size."""
    window: int | None = None
    """If set, only this many of the latest tokens are read, the query's own included."""


@dataclass(frozen=True)
class Recurrent:
    """One entry for each sequence: a float32 state, and a ring of the layer's latest inputs."""

    state: tuple[int, ...]
    inputs: int
    """Values for each token."""
    history: int
    """How many earlier tokens' inputs a token reads."""

    def ring_size(self, drafts: int) -> int:
        return self.history + 1 + drafts

    def entry_bytes(self, drafts: int, input_itemsize: int) -> int:
        return 4 * prod(self.state) + self.ring_size(drafts) * self.inputs * input_itemsize


class Place(NamedTuple):
    """Where a layer's entries lie."""

    entry: tuple[int, ...]
    table: int
    offset: int
    """How many of a token's values in its page belong to earlier layers."""


class Table(NamedTuple):
    """A group's block table on the device, for its layers of one head size."""

    group: int
    step: int
    """It has each page's number times this, as kernels count in pages of one head."""


@dataclass(frozen=True)
class CacheLayout:
    """The layers of a group have one window, and share each of the group's pages.

    A page belongs to one group at a time, so memory that a window frees can go to full attention,
    and the reverse. If all heads have one size, each head's pages lie together. If not, each
    page's heads do, so that a page can be cut into heads of any size.
    """

    windows: tuple[int | None, ...]
    """One for each group."""
    tables: tuple[Table, ...]
    layers: tuple[Place, ...]
    token_values: int
    """What a page holds for each token."""
    recurrent: tuple[Recurrent, ...] = ()
    """The layers that have a state instead of pages."""

    @staticmethod
    def of(
        specs: Sequence[Paged],
        recurrent: Sequence[Recurrent] = (),
        largest: Callable[[int], int] = int,
    ) -> "CacheLayout":
        """`largest` gives the largest of the ranks' sizes, as all must form the same groups."""
        groups = _grouped([(spec.window, largest(prod(spec.entry))) for spec in specs])
        windows = {group: spec.window for group, spec in zip(groups, specs, strict=True)}
        filled, layers = [0] * len(windows), []
        tables: dict[tuple[int, int], int] = {}
        for group, spec in zip(groups, specs, strict=True):
            table = tables.setdefault((group, spec.entry[-1]), len(tables))
            layers.append(Place(spec.entry, table, filled[group]))
            filled[group] += prod(spec.entry)
        head_sizes = {size for _, size in tables}
        values = max(filled) + -max(filled) % lcm(*head_sizes)
        steps = [Table(one, values // size if len(head_sizes) > 1 else 1) for one, size in tables]
        return CacheLayout(
            tuple(windows.values()), tuple(steps), tuple(layers), values, tuple(recurrent)
        )

    @property
    def is_page_major(self) -> bool:
        return any(table.step > 1 for table in self.tables)

    @property
    def page_values(self) -> int:
        return PAGE_SIZE * self.token_values

    @property
    def max_pages(self) -> int:
        """Kernels find a token's place in 32 bits. Page 0 is extra."""
        return 2**31 // (PAGE_SIZE * max(table.step for table in self.tables)) - 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _grouped(layers: Sequence[tuple[int | None, int]]) -> list[int]:
    """Each layer's group, from its window and the size of its entry."""
    windows = {window for window, _ in layers}
    sums = {
        total
        for one in windows
        for total in accumulate(size for window, size in layers if window == one)
    }
    choices = []
    for room in sums:
        groups, kinds = _fill(layers, room)
        if room >= max(size for _, size in layers) and len(kinds) <= max(_MAX_GROUPS, len(windows)):
            tokens = sum(min(window or _TYPICAL_LENGTH, _TYPICAL_LENGTH) for window in kinds)
            choices.append((room * tokens, len(kinds), groups))
    return min(choices)[-1]


def _fill(
    layers: Sequence[tuple[int | None, int]], room: int
) -> tuple[list[int], list[int | None]]:
    """Puts each layer into the first group with room. Also gives each group's window."""
    groups, windows, used = [], list[int | None](), list[int]()
    for window, size in layers:
        fitting = (
            at for at, one in enumerate(windows) if one == window and used[at] + size <= room
        )
        if (group := next(fitting, len(windows))) == len(windows):
            windows.append(window)
            used.append(0)
        used[group] += size
        groups.append(group)
    return groups, windows
