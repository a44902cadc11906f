"""Lays a step's tokens out in tiles, and packs them into the one array that the step uploads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.params import (
    MAX_KV_SPLITS,
    PREFILL_TILE,
    AttentionParams,
)
from tgi_trtllm._embedded.kernels.prepare_inputs.reference import PLACEHOLDER_ID
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.step import PrefillChunk, StepInput

ATTENTION_SIZES = frozenset({1, 33, PREFILL_TILE + 1})
"""The batch sizes from which `Shape.padded` leads to another attention kernel."""

SHORT_CHUNK = 32
"""Up to this size a chunk is better cut into decode tiles, whose context can be split."""
_MAX_TILED_READS = 65_536
"""Each decode tile reads its whole context. Beyond this for all chunks, prefill tiles win."""
_MIN_SPLIT_SIZE = 64
_TOLERABLE_SPLIT_SIZE = 16_384
"""One program reads this many tokens faster than the host launches a step without a graph."""
_PROGRAMS_PER_PROCESSOR = 8

_Array = TypeVar("_Array", Tensor, NDArray[np.int64])


@dataclass(frozen=True)
class Shape:
    """Everything about a batch that a CUDA graph has fixed."""

    tokens: int
    decode_tiled_tokens: int
    decode_tiles: int
    prefill_tiles: int
    kv_splits: int

    @staticmethod
    def padded(tokens: int, *, mostly_prefill: bool = False) -> "Shape":
        """A small batch splits contexts to fill the GPU; a large one has room for long chunks.
        None does both, because merging the splits would overwrite the prefill tiles' output."""
        if tokens > PREFILL_TILE:
            # Even an empty decode tile costs time.
            decode_tiles = PREFILL_TILE if mostly_prefill else tokens
            return Shape(tokens, tokens, decode_tiles, 2 * tokens // PREFILL_TILE + 2, kv_splits=1)
        kv_splits = MAX_KV_SPLITS if tokens <= 8 else 16 if tokens <= 32 else 4
        return Shape(tokens, tokens, tokens, 0, kv_splits)

    def blank(self, padding_slot: int) -> NDArray[np.int64]:
        """A packed batch of nothing but padding."""
        packed = np.zeros(sum(size + size % 2 for size in self._sizes()), dtype=np.int64)
        self.unpack(packed)[2][:] = padding_slot
        return packed

    def unpack(self, packed: _Array) -> list[_Array]:
        """The split size; each token's id, slot and offset; the decode and the prefill tiles."""
        sizes = self._sizes()
        # Every part starts on 16 bytes, or Triton would compile again for each alignment.
        starts = accumulate((size + size % 2 for size in sizes), initial=0)
        return [packed[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    def _sizes(self) -> tuple[int, ...]:
        return 1, *[self.tokens] * 3, 2 * self.decode_tiles, 3 * self.prefill_tiles


class Packed(NamedTuple):
    values: NDArray[np.int64]
    shape: Shape
    fits_graph: bool


class BatchPacker:
    def __init__(
        self, layers: Sequence[AttentionParams], processors: int, padding_slot: int
    ) -> None:
        self.padding_slot = padding_slot
        self._tile_tokens = min(layer.decode_tile_tokens for layer in layers)
        # It takes this many tiles to keep the whole device busy.
        self._parallel_tiles = max(processors * _PROGRAMS_PER_PROCESSOR // layers[0].kv_heads, 1)
        self._reach = max(layer.window or 2**62 for layer in layers)

    def agree(self, parallel: Parallel) -> None:
        """Ranks may have different numbers of heads, and must still pad a step to one size."""
        self._tile_tokens = parallel.least(self._tile_tokens)
        self._parallel_tiles = parallel.least(self._parallel_tiles)

    def contexts(self, lengths: NDArray[np.int64]) -> list[int]:
        """How much of each sequence attention reads."""
        contexts: list[int] = np.minimum(lengths, self._reach).tolist()
        return contexts

    def split_size(self, contexts: list[int]) -> int:
        """The context length that gives every processor an equal share."""
        return max(_MIN_SPLIT_SIZE, sum(contexts) // self._parallel_tiles)

    def pack(
        self, step: StepInput, graph_sizes: Sequence[int], *, mostly_prefill: bool = False
    ) -> Packed:
        """Pads to the first of `graph_sizes` that suits the step, if one does."""
        decoding = self.contexts(step.decode_lengths)
        shapes = (Shape.padded(size, mostly_prefill=mostly_prefill) for size in graph_sizes)
        padded = next(shapes, None)
        if padded and not padded.prefill_tiles:
            reads = self._tile_contexts(step.chunks)
            contexts = decoding + reads
            split_size = self.split_size(contexts)
            if sum(reads) <= _MAX_TILED_READS and _is_balanced(contexts, split_size, padded):
                tiles = self._decode_tiles(step, step.chunks)
                return Packed(self._fill(step, padded, split_size, tiles, []), padded, True)
            padded = next((shape for shape in shapes if shape.prefill_tiles), None)

        short = list(takewhile(_suits_decode_tiles, step.chunks))
        contexts = decoding + self._tile_contexts(short)
        split_size = self.split_size(contexts)
        tiles = self._decode_tiles(step, short)
        tiled = step.decode_tokens + sum(len(chunk.tokens) for chunk in short)
        prefill = _prefill_tiles(tiled, step.chunks[len(short) :])
        has_room = (
            padded and len(prefill) <= padded.prefill_tiles and len(tiles) <= padded.decode_tiles
        )
        if padded and has_room and _is_balanced(contexts, split_size, padded):
            return Packed(self._fill(step, padded, split_size, tiles, prefill), padded, True)
        kv_splits = min(MAX_KV_SPLITS, -(-max(contexts, default=1) // split_size))
        shape = Shape(step.tokens, tiled, len(tiles), len(prefill), kv_splits)
        return Packed(self._fill(step, shape, split_size, tiles, prefill), shape, False)

    def _tile_contexts(self, chunks: Sequence[PrefillChunk]) -> list[int]:
        size = self._tile_tokens
        return [
            min(chunk.start + offset + size, self._reach)
            for chunk in chunks
            for offset in range(0, len(chunk.tokens), size)
        ]

    def _decode_tiles(self, step: StepInput, chunks: Sequence[PrefillChunk]) -> NDArray[np.int64]:
        sizes = [1 + step.drafts] * step.speculating
        sizes += [1] * (len(step.decode_slots) - step.speculating)
        sizes += [len(chunk.tokens) for chunk in chunks]
        if max(sizes, default=0) > (most := self._tile_tokens):
            sizes = [min(most, size - done) for size in sizes for done in range(0, size, most)]
        counts = np.array(sizes, dtype=np.int64)
        return np.stack([counts.cumsum() - counts, counts], axis=1)

    def _fill(
        self,
        step: StepInput,
        shape: Shape,
        split_size: int,
        decode_tiles: NDArray[np.int64],
        prefill_tiles: list[tuple[int, int, int]],
    ) -> NDArray[np.int64]:
        packed = shape.blank(self.padding_slot)
        split_sizes, tokens, slots, offsets, packed_decode, packed_prefill = shape.unpack(packed)
        split_sizes[0] = split_size
        packed_decode[: decode_tiles.size] = decode_tiles.ravel()
        packed_prefill[: 3 * len(prefill_tiles)] = np.ravel(prefill_tiles)

        end = step.decode_tokens
        tokens[:end] = PLACEHOLDER_ID
        slots[:end] = step.for_each_decode_token(step.decode_slots)
        if drafted := step.speculative_tokens:
            offsets[:drafted] = np.arange(drafted) % (1 + step.drafts)
        for chunk in step.chunks:
            size = len(chunk.tokens)
            where = slice(end, end := end + size)
            tokens[where] = chunk.tokens
            slots[where] = chunk.slot
            offsets[where] = np.arange(chunk.start, chunk.start + size)
        return packed


def _suits_decode_tiles(chunk: PrefillChunk) -> bool:
    """They are causal, which an image may not be."""
    return len(chunk.tokens) <= SHORT_CHUNK and not chunk.images


def _is_balanced(contexts: list[int], split_size: int, shape: Shape) -> bool:
    """Whether the shape splits the longest context finely enough."""
    return max(contexts, default=0) / shape.kv_splits <= max(_TOLERABLE_SPLIT_SIZE, 2 * split_size)


def _prefill_tiles(first: int, chunks: Sequence[PrefillChunk]) -> list[tuple[int, int, int]]:
    """Those with the longest context come first, so that none is left to run alone at the end."""
    tiles = []
    for chunk in chunks:
        size = len(chunk.tokens)
        tiles += [(chunk.start + at, (first, size, at)) for at in range(0, size, PREFILL_TILE)]
        first += size
    return [tile for _, tile in sorted(tiles, reverse=True)]
