"""Staging on the GPU, in one launch for all layers."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.staging.reference import Pieces

_BLOCK = 4096


def stage(gpu: Gpu, pieces: Pieces, entries: Tensor, rows: Tensor, *, gather: bool) -> None:
    _stage[len(entries), len(pieces.sizes), -(-max(pieces.sizes) // _BLOCK)](
        pieces.pieces[0], pieces.table, entries, rows, pieces.entry_bytes, pieces.alignment,
        _BLOCK, gather,
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["entries"])
def _stage(
    first_piece, table, entries, rows,
    ROW: tl.constexpr, ALIGNMENT: tl.constexpr, BLOCK: tl.constexpr, GATHER: tl.constexpr,
):  # fmt: skip
    row, piece = tl.program_id(0).to(tl.int64), table + 3 * tl.program_id(1)
    distance = tl.multiple_of(tl.load(piece), ALIGNMENT)
    size = tl.multiple_of(tl.load(piece + 1), ALIGNMENT)
    place = tl.multiple_of(tl.load(piece + 2), ALIGNMENT)
    offsets = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    pooled = first_piece + distance + tl.load(entries + row) * size + offsets
    staged = rows + row * ROW + place + offsets
    inside = offsets < size
    if GATHER:
        tl.store(staged, tl.load(pooled, inside), inside)
    else:
        tl.store(pooled, tl.load(staged, inside), inside)
