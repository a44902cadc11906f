"""What each layer keeps between steps, and how layers are grouped to share one pool of pages."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

PAGE_SIZE = 16
"""Tokens in one page of the KV cache: the unit of allocation and of prefix reuse."""
_MAX_GROUPS = 8
"""Each group costs the scheduler a block table for every sequence."""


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


@dataclass(frozen=True)
class CacheLayout:
    """The layers of a group have one window and one block table.

    A page spans every buffer and belongs to one group at a time, whose layers each use one of the
    buffers. So memory that a window frees can go to full attention, and the reverse.
    """

    windows: tuple[int | None, ...]
    """One for each group."""
    buffers: tuple[tuple[int, ...], ...]
    """The entry shape of each."""
    layers: tuple[tuple[int, int], ...]
    """Each layer's group and buffer."""
    recurrent: tuple[Recurrent, ...] = ()
    """The layers that have a state instead of pages."""

    @staticmethod
    def of(specs: Sequence[Paged], recurrent: Sequence[Recurrent] = ()) -> "CacheLayout":
        size = _group_size(list(Counter(spec.window for spec in specs).values()))
        groups: dict[tuple[int | None, int], int] = {}
        buffers: dict[tuple[tuple[int, ...], int], int] = {}
        with_window: Counter[int | None] = Counter()
        in_group: defaultdict[int, Counter[tuple[int, ...]]] = defaultdict(Counter)
        layers = []
        for spec in specs:
            group = groups.setdefault((spec.window, with_window[spec.window] // size), len(groups))
            buffer = buffers.setdefault((spec.entry, in_group[group][spec.entry]), len(buffers))
            with_window[spec.window] += 1
            in_group[group][spec.entry] += 1
            layers.append((group, buffer))
        windows = tuple(window for window, _ in groups)
        entries = tuple(entry for entry, _ in buffers)
        return CacheLayout(windows, entries, tuple(layers), tuple(recurrent))

    @property
    def page_values(self) -> int:
        return PAGE_SIZE * sum(map(prod, self.buffers))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _group_size(layer_counts: list[int]) -> int:
    """The size that leaves the fewest buffers unused in groups that are not full."""

    def groups(size: int) -> int:
        return sum(-(-count // size) for count in layer_counts)

    most = max(_MAX_GROUPS, len(layer_counts))
    sizes = [size for size in range(max(layer_counts), 0, -1) if groups(size) <= most]
    return min(sizes, key=lambda size: size * groups(size))
