"""Recurrent layers' states on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import Recurrent

PREFILL = -1
"""In place of the position from which a sequence's state resumes."""


class LayerStates(NamedTuple):
    states: Tensor
    """float32 [entries, ...]"""
    rings: Tensor
    """[entries, ring size, inputs]: the layer's latest inputs, by position modulo the size."""
    runs: Tensor
    """[3, tokens]: of each token's sequence, its entry, the position that its state resumes from
    or `PREFILL`, and its tokens in this batch."""


class RecurrentStates:
    """A state cannot be rewound, and a decode step may be dropped or have its drafts rejected. So
    such a step saves the state as it was before its own tokens, and keeps their inputs in a ring.
    The next step first replays those that were accepted. A prefill chunk is final, and saves the
    state after it."""

    def __init__(
        self,
        layers: Sequence[Recurrent],
        entries: int,
        slots: int,
        drafts: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """The layers have one shape. Entry 0 is extra, for padding."""
        first, sizes = layers[0], (len(layers), entries + 1)
        self.states = torch.empty(*sizes, *first.state, dtype=torch.float32, device=device)
        ring = first.ring_size(drafts), first.inputs
        self.rings = torch.empty(*sizes, *ring, dtype=dtype, device=device)
        self.entries = torch.zeros(slots, dtype=torch.int64, device=device)
        """Each slot's."""
        self.positions = torch.zeros_like(self.entries)
        """For each slot, the first position that its saved state has not seen."""

    def copy(self, source: int, target: int) -> None:
        self.states[:, target] = self.states[:, source]
        self.rings[:, target] = self.rings[:, source]

    def begin(self, slots: Tensor, decodes: Tensor, last_position: Tensor) -> Tensor:
        """Gives a batch's `LayerStates.runs`, and notes how far it takes the states that decode."""
        saved = self.positions[slots]
        self.positions[slots] = torch.where(decodes, last_position, saved)
        counts = torch.zeros_like(self.entries).index_add_(0, slots, torch.ones_like(slots))
        resume = saved.masked_fill_(~decodes, PREFILL)
        return torch.stack([self.entries[slots], resume, counts[slots]])
