"""A step's tokens on the device, and where their sequences lie in the KV cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE, CacheLayout, Place
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.lora.operands import BatchAdapters
from tgi_trtllm._embedded.kernels.states import LayerStates, RecurrentStates


class KvCache:
    """Every layer's entries, and the block tables."""

    def __init__(
        self,
        layout: CacheLayout,
        pages: int,
        table_shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`table_shape` is the slots, and the pages that each may have. Page 0 is extra."""
        self._layout = layout
        piece = layout.token_values if layout.is_page_major else layout.layers[0].entry[-1]
        pieces = layout.token_values // piece, pages + 1, PAGE_SIZE * piece
        self.pool = torch.empty(pieces, dtype=dtype, device=device)
        """[a page's pieces, pages, values]"""
        slots, width = table_shape
        # Each table starts on 16 bytes, or Triton would compile again for each alignment.
        shape = (len(layout.tables), slots, width + -width % 4)
        self.block_tables = torch.zeros(shape, dtype=torch.int32, device=device)
        self.layers = [
            (self._entries(one), self.block_tables[one.table], one.table) for one in layout.layers
        ]
        self.rope_shifts: Tensor | None = None
        """[slots], if images are served with M-RoPE: what it adds to the positions of text."""

    def _entries(self, place: Place) -> Tensor:
        """In a page-major pool the heads overlap, and the block table skips the others' rows."""
        (kinds, heads, size), pages = place.entry, self.pool.shape[1]
        rows = ((pages - 1) * self._layout.tables[place.table].step + 1) * PAGE_SIZE
        apart = PAGE_SIZE if self._layout.is_page_major else rows
        strides = heads * apart * size, apart * size, size, 1
        return self.pool.as_strided((kinds, heads, rows, size), strides, place.offset * apart)

    def table_entries(self, pages: NDArray[np.int64]) -> NDArray[np.int64]:
        """Turns rows of group, slot, index and page into rows of table, slot, index and value."""
        if not self._layout.is_page_major:
            return pages
        groups, steps = np.transpose(self._layout.tables)
        rows, tables = (pages[:, :1] == groups).nonzero()
        return np.column_stack([tables, pages[rows, 1:3], pages[rows, 3] * steps[tables]])

    def locate(self, slots: Tensor, positions: Tensor) -> Tensor:
        """The slot mappings, [tables, ...]: where these positions of these sequences lie."""
        pages = self.block_tables[:, slots, positions // PAGE_SIZE]
        return torch.add(positions % PAGE_SIZE, pages, alpha=PAGE_SIZE)


class LayerCache(NamedTuple):
    entries: Tensor
    """[keys and values, KV heads, pages * PAGE_SIZE, head size]. See `rows_between_heads`."""
    block_table: Tensor
    """int32 [slots, pages]. Pages behind a window may be another sequence's by now."""
    slot_mapping: Tensor
    """Where in `entries` each token's key and value go."""


def rows_between_heads(entries: Tensor) -> int:
    """It is not their length in a page-major pool."""
    return entries.stride(1) // entries.shape[-1]


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: slice
    slot: int
    positions: range


class Rotation(NamedTuple):
    """A token's cosines and sines are `table[rows[token] + shifts[its slot]]`."""

    table: Tensor | None
    rows: Tensor
    shifts: Tensor | None = None


class BatchImages(NamedTuple):
    mask: Tensor
    """bool [tokens]: which are images'."""
    embeddings: Tensor
    """[levels, tokens, hidden size], zero for the others. The first level replaces the tokens' own
    embeddings, and each further one is added after the next block (DeepStack)."""
    stand_in_token: int
    """Whose per-layer embeddings they get."""
    rotation: Rotation | None
    """With M-RoPE. A kernel reads it before the one before has ended, so no layer may make it."""
    ahead: Tensor | None
    """int32 [tokens]: how many of the tokens after it each sees in a bidirectional layer."""


@dataclass
class Batch:
    """Each sequence's tokens are together and in order.

    Attention covers the first `decode_tiled_tokens` in decode tiles: a few tokens each, with the
    context split among programs. It covers the long chunks after them in prefill tiles.
    """

    gpu: Gpu | None
    """None runs the reference kernels."""
    cache: KvCache
    tokens: Tensor
    slots: Tensor
    positions: Tensor
    slot_mappings: Tensor
    """[block tables, tokens]"""
    padding_slot: int
    """The slot of the tokens that only fill a CUDA graph. Their activations may be NaN."""
    decode_tiles: Tensor
    """[tiles, 2]: first token and count. A count of 0 is padding."""
    decode_tiled_tokens: int
    kv_splits: int
    split_size: Tensor
    """[1]: the least context worth a split of its own."""
    prefill_tiles: Tensor | None = None
    """[tiles, 3]: the chunk's first token, its length, and the tile's offset in it. A length of 0
    is padding."""
    round_activations: bool = False
    """A weight format that rounds the activations of large batches must do so in this one too."""
    recurrent: tuple[RecurrentStates, Tensor] | None = None
    """The states, and what `RecurrentStates.begin` gave."""
    layer_inputs: Tensor | None = None
    """[tokens, layers, size], in a model with per-layer embeddings."""
    adapters: BatchAdapters | None = None
    images: BatchImages | None = None
    stops_early: bool = False
    """Most tokens need only their keys and values, so a model may stop after its last cache write.
    See `Forward.finish`."""

    def rotation(self, table: Tensor | None, axes: Tensor | None) -> Rotation:
        """Takes a layer's `rope` and `rope_axes`."""
        if axes is None:
            return Rotation(table, self.positions)
        if self.images and self.images.rotation:
            return self.images.rotation
        return Rotation(table, self.positions, self.cache.rope_shifts)

    @property
    def ahead(self) -> Tensor | None:
        """None if every token is causal. See `BatchImages`."""
        return self.images.ahead if self.images else None

    def layer_cache(self, layer: int) -> LayerCache:
        entries, block_table, number = self.cache.layers[layer]
        return LayerCache(entries, block_table, self.slot_mappings[number])

    def layer_states(self, layer: int) -> LayerStates:
        pool, runs = cast(tuple[RecurrentStates, Tensor], self.recurrent)
        return LayerStates(pool.states[layer], pool.rings[layer], runs)

    @cached_property
    def runs(self) -> list[Run]:
        """The same batch for the reference kernels. It waits for the device."""
        slots, positions = self.slots.tolist(), self.positions.tolist()
        runs, first = [], 0
        for end, (slot, position) in enumerate(zip(slots, positions, strict=True), start=1):
            if end == len(slots) or (slots[end], positions[end]) != (slot, position + 1):
                runs.append(Run(slice(first, end), slot, range(positions[first], position + 1)))
                first = end
        return runs
