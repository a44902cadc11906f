"""Keeps adapters in host memory, swaps them onto the device, and tiles each batch by adapter."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._contract import Adapter
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.lora.operands import (
    MAX_SMALL_ROWS,
    NONE,
    BatchAdapters,
    Tiles,
    tile_size,
)
from tgi_trtllm._embedded.kernels.matmul.sizes import most_tiles
from tgi_trtllm._embedded.step import StepInput
from tgi_trtllm._embedded.weights.lora import HostAdapter, LoraBank
from tgi_trtllm._embedded.weights.peft import SavedAdapter
from tgi_trtllm._embedded.worker.transfer import staged

Reach = Literal["linears", "experts"]
"""How far a batch's adapters go. Each has its own kernels, and so its own CUDA graphs."""

LORA_SIZES = (1, 2, 64, MAX_SMALL_ROWS + 1)
"""Batch sizes that between them take every LoRA kernel."""

_Array = TypeVar("_Array", Tensor, NDArray[np.int32])


class AdapterStore:
    def __init__(self, bank: LoraBank, slots: int, max_tokens: int) -> None:
        self.reaches: tuple[Reach, ...] = (
            ("linears", "experts") if bank.has_experts else ("linears",)
        )
        self._bank = bank
        self._host: dict[int, HostAdapter] = {}
        self._of_sequence = np.full(slots, NONE, np.int32)
        """The adapter slot of each sequence's slot."""
        self._on_experts = np.zeros(bank.slots, bool)
        self._on_head = np.zeros(bank.slots, bool)
        self._heads: list[int] = []
        """The last step's adapter slots that change the head."""
        size = max(self._starts(tokens)[-1] for tokens in (max_tokens, MAX_SMALL_ROWS))
        self._packed = torch.full((size,), NONE, dtype=torch.int32, device=bank.values.device)
        """Every graph reads its tiles from here."""

    def load(self, adapter: Adapter) -> None:
        """Any thread may call this."""
        bank, device = self._bank, self._packed.device
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            saved = SavedAdapter(Path(adapter.path), adapter.name, bank.max_rank)
            self._host[adapter.id] = bank.read(saved)

    def drop(self, id: int) -> None:
        self._host.pop(id, None)

    def apply(self, step: StepInput) -> None:
        for slot, id in step.adapter_swaps:
            values, kinds = self._host[id]
            self._on_experts[slot], self._on_head[slot] = "experts" in kinds, "head" in kinds
            self._bank.values[slot].copy_(values, non_blocking=True)
        for setup in step.admitted:
            self._of_sequence[setup.slot] = NONE if setup.adapter is None else setup.adapter

    def pack(self, step: StepInput, tokens: int) -> Reach | None:
        """Uploads the tiles of a step that is padded to `tokens`, unless it has no adapters."""
        slots = np.concatenate(
            [
                step.for_each_decode_token(step.decode_slots),
                *(np.full(len(chunk.tokens), chunk.slot) for chunk in step.chunks),
            ]
        )
        adapters = self._of_sequence[slots]
        counts = np.bincount(adapters - NONE, minlength=1 + self._bank.slots)
        self._heads = (self._on_head & (counts[1:] > 0)).nonzero()[0].tolist()
        if counts[0] == len(adapters):
            return None
        size, packed = tile_size(tokens), np.full(self._starts(tokens)[-1], NONE, np.int32)
        token_slots, tile_slots, rows = self._unpack(packed, tokens)
        tiles = -(-counts // size)
        gaps = tiles * size - counts
        places = np.arange(len(adapters)) + (gaps.cumsum() - gaps).repeat(counts)
        rows[places] = adapters.argsort(kind="stable")
        tile_slots[: tiles.sum()] = np.arange(NONE, self._bank.slots).repeat(tiles)
        token_slots[: len(adapters)] = adapters
        self._packed[: len(packed)].copy_(staged(packed, self._packed.device), non_blocking=True)
        return "experts" if self._on_experts[counts[1:] > 0].any() else "linears"

    def for_batch(self, tokens: int, reach: Reach) -> BatchAdapters:
        """What `pack` uploaded last."""
        token_slots, tile_slots, rows = self._unpack(self._packed, tokens)
        tiles = Tiles(tile_slots, rows.view(len(tile_slots), -1))
        return BatchAdapters(tiles, token_slots, on_experts=reach == "experts")

    def for_head(self, batch: Batch, rows: slice | Tensor) -> Batch:
        """The last step's batch, for the logits of these of its tokens."""
        if not (self._heads and batch.adapters):
            return batch
        slots = batch.adapters.slots[rows]
        head_rows = {slot: slots == slot for slot in self._heads}
        return replace(batch, adapters=replace(batch.adapters, head_rows=head_rows))

    def _sizes(self, tokens: int) -> tuple[int, int, int]:
        tiles = most_tiles(tokens, 1 + self._bank.slots, tile_size(tokens))
        return tokens, tiles, tiles * tile_size(tokens)

    def _starts(self, tokens: int) -> list[int]:
        # Every part starts on 16 bytes, or Triton would compile again for each alignment.
        return list(accumulate((size + -size % 4 for size in self._sizes(tokens)), initial=0))

    def _unpack(self, packed: _Array, tokens: int) -> list[_Array]:
        parts = zip(self._starts(tokens), self._sizes(tokens), strict=False)
        return [packed[start : start + size] for start, size in parts]
