"""What the kernels work on."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 1e-12
"""Keeps a row of zeros from being divided by zero."""
MAX_UNROUNDED_TOKENS = 32
"""A product of up to this many rows is bound by reading its FP8 weight, so rounding the rows to
FP8 too would lose precision and gain no speed."""


class Quantized(NamedTuple):
    """Values within FP8's range, with one float32 scale for each row."""

    values: Tensor
    scale: Tensor


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Tensor
    """[outputs, inputs]"""
    bias: Tensor | None = None
    scale: Tensor | None = None
    """One for each output, when the weight is FP8."""

    def quantizes(self, rows: int) -> bool:
        """Whether the input is rounded to FP8 too."""
        return self.scale is not None and rows > MAX_UNROUNDED_TOKENS


@dataclass(frozen=True, slots=True)
class Norm:
    """RMS normalisation."""

    weight: Tensor
    eps: float


@dataclass(slots=True)
class Residual:
    """The residual stream. An addition may wait in `pending` for the next norm to fuse it."""

    value: Tensor
    pending: Tensor | None = None

    def settle(self) -> Tensor:
        """The stream's current value. Later layers overwrite it."""
        if self.pending is not None:
            self.value += self.pending
            self.pending = None
        return self.value


@dataclass(slots=True)
class Attention:
    """One attention layer: its shape, what it does to queries and keys, and its cache."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0
    """Positions that a query sees, its own included; 0 is all."""
    softcap: float = 0.0
    rope: Tensor | None = None
    """float32 [positions, head_dim]: cosines, then sines."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    key_scale: float = 1.0
    """An FP8 cache holds keys divided by this."""
    value_scale: float = 1.0
    cache: Tensor = torch.empty(0)  # noqa: RUF009 - replaced, never written to
    """[keys and values, kv_heads, cache slots, head_dim]"""

    @property
    def cache_scales(self) -> tuple[float, float]:
        return (self.key_scale, self.value_scale) if self.cache.dtype == FP8 else (1.0, 1.0)


class Run(NamedTuple):
    """Consecutive rows of one sequence, and where its whole context lies in the cache."""

    rows: slice
    slot_mapping: Tensor


@dataclass
class Batch:
    """A step's tokens, one to a row, with each sequence's rows together and in order.

    Attention covers the first `decode_tiled_tokens` in tiles of a few rows,
    each split over the context,
    and the long prompt chunks after them in blocks.
    """

    tokens: Tensor
    slots: Tensor
    positions: Tensor
    slot_mapping: Tensor
    """Where in the cache each row's key and value go."""
    table: Tensor
    """int32 [slots, pages]: every sequence's pages."""
    tiles: Tensor
    """[tiles, 2]: first row and row count. A count of 0 is padding."""
    decode_tiled_tokens: int
    splits: int
    split_size: Tensor
    """[1]: the least context worth a split of its own."""
    blocks: Tensor | None = None
    """[blocks, 3]: the chunk's first row, its length, and the block's offset in it. A length of
    0 is padding."""

    @cached_property
    def runs(self) -> list[Run]:
        """The same batch for the PyTorch reference. It waits for the device."""
        slots, positions = self.slots.tolist(), self.positions.tolist()
        in_page = torch.arange(PAGE_SIZE, device=self.table.device)
        runs, first = [], 0
        for end, (slot, position) in enumerate(zip(slots, positions, strict=True), start=1):
            if end < len(slots) and (slots[end], positions[end]) == (slot, position + 1):
                continue
            pages = self.table[slot, : position // PAGE_SIZE + 1, None]
            runs.append(
                Run(slice(first, end), (pages * PAGE_SIZE + in_page).flatten()[: position + 1])
            )
            first = end
        return runs


def locate(table: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
    """Where in the cache these positions of these sequences lie."""
    return torch.add(positions % PAGE_SIZE, table[slots, positions // PAGE_SIZE], alpha=PAGE_SIZE)


class SamplerInput(NamedTuple):
    """How to draw a token from each row of logits."""

    options: Tensor
    """float32 [rows, 4]: temperature (0 is greedy), top-k, top-p and min-p."""
    seeds: Tensor
    positions: Tensor
    """With the seed, this fixes the noise, whatever else is in the batch."""


class SamplerOutput(NamedTuple):
    tokens: Tensor
    logprobs: Tensor
    normalizers: Tensor
    """Each row's log-sum-exp: a logit minus this is a log probability."""


NGRAM = 4
"""The longest suffix that n-gram drafting looks for."""
MAX_KV_SPLITS = 32
"""The most programs that share one tile's context."""
PREFILL_TILE = 128
"""Rows of a long chunk in each block."""


def decode_tile_queries(layer: Attention) -> int:
    """Queries in one tile, counting each head that shares a key. Tensor cores need 16."""
    return max(16, 1 << (layer.heads // layer.kv_heads - 1).bit_length())


def decode_tile_tokens(layer: Attention) -> int:
    return decode_tile_queries(layer) // (layer.heads // layer.kv_heads)
