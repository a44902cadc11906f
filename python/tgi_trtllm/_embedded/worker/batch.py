"""Lays a plan out as rows, and packs it into the one array that a step uploads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import MAX_KV_SPLITS, PREFILL_TILE
from tgi_trtllm._embedded.scheduling.schedule import Chunk, Schedule

PLACEHOLDER_ID = -1
"""In place of a token: the device has it, and the row's offset counts from its position."""

_SHORT_CHUNK = 32
"""Up to this size a chunk is better cut into tiles, whose context can be split, than blocks."""
_MAX_TILED_READS = 65_536
"""Each tile reads its whole context. Beyond this many tokens for all chunks, blocks win."""
_MIN_SPAN = 64
_TOLERABLE_SPAN = 16_384
"""One program reads this many tokens faster than the host launches a step without a graph."""

_Array = TypeVar("_Array", Tensor, NDArray[np.int64])


@dataclass(frozen=True)
class Shape:
    """Everything about a batch that a recorded graph has fixed."""

    rows: int
    decode_tiled_tokens: int
    tiles: int
    blocks: int
    splits: int

    @staticmethod
    def padded(rows: int) -> "Shape":
        """A small batch splits contexts to fill the GPU; a large one has room for long chunks.
        None does both, because merging the splits would overwrite the rows of the blocks."""
        if rows > PREFILL_TILE:
            return Shape(rows, rows, tiles=rows, blocks=2 * rows // PREFILL_TILE + 2, splits=1)
        splits = MAX_KV_SPLITS if rows <= 8 else 16 if rows <= 32 else 4
        return Shape(rows, rows, tiles=rows, blocks=0, splits=splits)

    def blank(self, padding_slot: int) -> NDArray[np.int64]:
        """A packed batch of nothing but padding."""
        packed = np.zeros(sum(size + size % 2 for size in self._sizes()), dtype=np.int64)
        self.unpack(packed)[2][:] = padding_slot
        return packed

    def unpack(self, packed: _Array) -> list[_Array]:
        """The split size, each row's token, slot and offset, the tiles and the blocks."""
        sizes = self._sizes()
        # Every part starts on 16 bytes, or Triton would compile again for each alignment.
        starts = accumulate((size + size % 2 for size in sizes), initial=0)
        return [packed[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    def _sizes(self) -> tuple[int, ...]:
        return 1, self.rows, self.rows, self.rows, 2 * self.tiles, 3 * self.blocks


@dataclass(frozen=True)
class Layout:
    decode_tile_tokens: int
    parallel_tiles: int
    """How many tiles it takes to keep the whole device busy."""
    padding_slot: int

    def split_size(self, contexts: list[int]) -> int:
        """The context length that gives every processor an equal share."""
        return max(_MIN_SPAN, sum(contexts) // self.parallel_tiles)

    def pack(
        self, plan: Schedule, recorded: Sequence[int]
    ) -> tuple[NDArray[np.int64], Shape, bool]:
        """Pads to one of the `recorded` sizes if a graph suits the plan, and says whether."""
        decoding = [len(sequence.tokens) for sequence in (*plan.speculating, *plan.decoding)]
        shapes = map(Shape.padded, recorded)
        padded = next(shapes, None)
        if padded and not padded.blocks:
            reads = self._tile_contexts(plan.chunks)
            split_size = self.split_size(decoding + reads)
            if sum(reads) <= _MAX_TILED_READS and _is_balanced(
                decoding + reads, split_size, padded
            ):
                return (
                    self._fill(plan, padded, split_size, self._tiles(plan, plan.chunks), []),
                    padded,
                    True,
                )
            padded = next((shape for shape in shapes if shape.blocks), None)

        short = [chunk for chunk in plan.chunks if chunk.size <= _SHORT_CHUNK]
        contexts = decoding + self._tile_contexts(short)
        split_size = self.split_size(contexts)
        tiles = self._tiles(plan, short)
        decode_tiled_tokens = plan.decode_rows + sum(chunk.size for chunk in short)
        blocks = _blocks(decode_tiled_tokens, plan.chunks[len(short) :])
        if padded and len(blocks) <= padded.blocks and _is_balanced(contexts, split_size, padded):
            return self._fill(plan, padded, split_size, tiles, blocks), padded, True
        splits = min(MAX_KV_SPLITS, -(-max(contexts, default=1) // split_size))
        shape = Shape(plan.padded_rows, decode_tiled_tokens, len(tiles), len(blocks), splits)
        return self._fill(plan, shape, split_size, tiles, blocks), shape, False

    def _tile_contexts(self, chunks: list[Chunk]) -> list[int]:
        step = self.decode_tile_tokens
        return [start + step for chunk in chunks for start in range(chunk.start, chunk.end, step)]

    def _tiles(self, plan: Schedule, chunks: list[Chunk]) -> NDArray[np.int64]:
        sizes = [plan.width] * len(plan.speculating) + [1] * len(plan.decoding)
        sizes += [chunk.size for chunk in chunks]
        if max(sizes, default=0) > (step := self.decode_tile_tokens):
            sizes = [min(step, size - done) for size in sizes for done in range(0, size, step)]
        counts = np.array(sizes, dtype=np.int64)
        return np.stack([counts.cumsum() - counts, counts], axis=1)

    def _fill(
        self,
        plan: Schedule,
        shape: Shape,
        split_size: int,
        tiles: NDArray[np.int64],
        blocks: list[Any],
    ) -> NDArray[np.int64]:
        packed = shape.blank(self.padding_slot)
        split_sizes, tokens, slots, offsets, packed_tiles, packed_blocks = shape.unpack(packed)
        split_sizes[0] = split_size
        packed_tiles[: tiles.size] = tiles.ravel()
        packed_blocks[: 3 * len(blocks)] = np.ravel(blocks)

        drafted, row = len(plan.speculating) * plan.width, plan.decode_rows
        tokens[:row] = PLACEHOLDER_ID
        if drafted:
            slots[:drafted] = np.repeat(
                [sequence.slot for sequence in plan.speculating], plan.width
            )
            offsets[:drafted] = np.arange(drafted) % plan.width
        slots[drafted:row] = [sequence.slot for sequence in plan.decoding]
        for sequence, start, end in plan.chunks:
            rows = slice(row, row := row + end - start)
            tokens[rows] = sequence.tokens[start:end]
            slots[rows] = sequence.slot
            offsets[rows] = np.arange(start, end)
        return packed


def _is_balanced(contexts: list[int], split_size: int, shape: Shape) -> bool:
    """Whether the shape splits the longest context finely enough."""
    return max(contexts, default=0) / shape.splits <= max(_TOLERABLE_SPAN, 2 * split_size)


def _blocks(first_row: int, chunks: list[Chunk]) -> list[tuple[int, int, int]]:
    """Those with the longest context come first, so that none is left to run alone at the end."""
    blocks = []
    for chunk in chunks:
        for offset in range(0, chunk.size, PREFILL_TILE):
            blocks.append((chunk.start + offset, (first_row, chunk.size, offset)))
        first_row += chunk.size
    return [block for _, block in sorted(blocks, reverse=True)]
