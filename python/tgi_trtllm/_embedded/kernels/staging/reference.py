"""Staging in plain PyTorch."""

from collections.abc import Sequence
from itertools import accumulate
from math import gcd

import torch
from torch import Tensor


class Pieces:
    """Where the pieces of a pool's entries lie."""

    def __init__(self, pools: Sequence[Tensor]) -> None:
        """Each of `pools` is contiguous, and [pieces, entries, the values of one piece]."""
        self.pieces = [piece.view(torch.uint8) for pool in pools for piece in pool]
        self.sizes = [piece.shape[1] for piece in self.pieces]
        self.entry_bytes = sum(self.sizes)
        offsets = [piece.data_ptr() - self.pieces[0].data_ptr() for piece in self.pieces]
        rows = zip(offsets, self.sizes, accumulate(self.sizes, initial=0), strict=False)
        self.table = torch.tensor(list(rows), device=self.pieces[0].device)
        """In bytes: each piece's distance from the first, its size, and its place in a row."""
        self.alignment = gcd(16, *offsets, *self.sizes)


def stage(pieces: Pieces, entries: Tensor, rows: Tensor, *, gather: bool) -> None:
    """Copies `entries` into `rows`, which is uint8 [entries, bytes], or back."""
    for piece, staged in zip(pieces.pieces, rows.split(pieces.sizes, dim=1), strict=True):
        if gather:
            staged.copy_(piece[entries])
        else:
            piece[entries] = staged
