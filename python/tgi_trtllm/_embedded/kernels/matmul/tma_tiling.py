"""Cuts a matmul into jobs for `tma_gemm.cu`. The costs were measured on an H200."""

from functools import lru_cache
from typing import NamedTuple

from tgi_trtllm._embedded.kernels.matmul.sizes import MIXED_TILE_TOKENS
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout

ROWS, CLUSTER = 128, 2
WIDTHS = {2: (32, 64), 1: (64, 96, 128, 160, 192, 224, 256)}
"""Of a tile, in tokens, by the blocks on each multiprocessor."""
_MAX_SPLITS = 8


class Tiling(NamedTuple):
    resident: int
    width: int
    splits: int
    """Of each tile in the last wave, which would leave multiprocessors idle."""


class Jobs(NamedTuple):
    blocks: int
    """That run at once."""
    whole: int
    """The tiles of the full waves."""
    rest: int

    @staticmethod
    def of(processors: int, layout: Layout, tokens: int, resident: int, width: int) -> "Jobs":
        blocks = processors * resident // CLUSTER * CLUSTER
        tiles = -(-tokens // width) * -(-layout.rows // (ROWS * CLUSTER)) * CLUSTER
        return Jobs(blocks, tiles - tiles % blocks, tiles % blocks)

    def most_splits(self, layout: Layout) -> int:
        return max(
            min(self.blocks // (self.rest or self.blocks), layout.row_bytes // 256, _MAX_SPLITS), 1
        )


@lru_cache(maxsize=4096)
def choose(processors: int, layout: Layout, tokens: int) -> Tiling:
    if tokens <= MIXED_TILE_TOKENS[-1]:
        # Reading the weight is the limit, and that takes all the blocks that there is room for.
        width = next(width for width in WIDTHS[2] if width >= tokens)
        return Tiling(2, width, Jobs.of(processors, layout, tokens, 2, width).most_splits(layout))
    stages = layout.inputs / (128 if layout.encoding == "w8a8" else 64)
    cycles = {}
    for width in WIDTHS[1]:
        jobs = Jobs.of(processors, layout, tokens, 1, width)
        tile = stages * (280 + 3.2 * width) + 500
        for splits in range(1, jobs.most_splits(layout) + 1):
            last = tile / splits + (splits > 1) * (2000 + width * (15 + 12 * splits))
            cycles[Tiling(1, width, splits)] = (
                jobs.whole / jobs.blocks * tile + bool(jobs.rest) * last
            )
    return min(cycles, key=cycles.__getitem__)
