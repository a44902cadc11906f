"""Cuts a matmul into jobs for `tma_gemm.cu`. The costs were measured on Hopper GPUs."""

from functools import lru_cache
from typing import NamedTuple

from tgi_trtllm._embedded.kernels.matmul.sizes import MIXED_TILE_TOKENS, TALL_TILE_TOKENS
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout

CLUSTER = 2
_MAX_SPLITS = 8
_MOST_TALL_ROWS = 8192


class Block(NamedTuple):
    """What a kernel is compiled for."""

    rows: int
    """Of a tile: 64 for each warpgroup that multiplies."""
    resident: int
    """The blocks on each multiprocessor."""
    widths: tuple[int, ...]
    """Of a tile, in tokens."""


NARROW = Block(128, 2, (32, 64))
TALL = Block(192, 1, (64, 96, 128, 160))
WIDE = Block(128, 1, (64, 96, 128, 160, 192, 224, 256))


class Tiling(NamedTuple):
    block: Block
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
    def of(processors: int, layout: Layout, tokens: int, block: Block, width: int) -> "Jobs":
        blocks = processors * block.resident // CLUSTER * CLUSTER
        tiles = -(-tokens // width) * -(-layout.rows // (block.rows * CLUSTER)) * CLUSTER
        return Jobs(blocks, tiles - tiles % blocks, tiles % blocks)

    def most_splits(self, layout: Layout) -> int:
        return max(
            min(self.blocks // (self.rest or self.blocks), layout.row_bytes // 256, _MAX_SPLITS), 1
        )


@lru_cache(maxsize=4096)
def choose(processors: int, layout: Layout, tokens: int) -> Tiling:
    # W8A8 has so few tokens too seldom to compile a kernel for them.
    if tokens <= MIXED_TILE_TOKENS[-1] and layout.encoding != "w8a8":
        # Reading the weight is the limit, and that takes all the blocks that there is room for.
        width = next(width for width in NARROW.widths if width >= tokens)
        jobs = Jobs.of(processors, layout, tokens, NARROW, width)
        return Tiling(NARROW, width, jobs.most_splits(layout))
    is_widened = layout.encoding not in ("dense", "w8a8")
    divides = layout.rows % (TALL.rows * CLUSTER) == 0 and layout.rows <= _MOST_TALL_ROWS
    block = TALL if is_widened and divides and tokens <= TALL_TILE_TOKENS else WIDE
    stages = layout.inputs / (128 if layout.encoding == "w8a8" else 64)
    cycles = {}
    for width in block.widths:
        jobs, area = Jobs.of(processors, layout, tokens, block, width), width * block.rows / 128
        tile = stages * (280 + 3.2 * area) + 500
        for splits in range(1, jobs.most_splits(layout) + 1):
            last = tile / splits + (splits > 1) * (2000 + area * (6 + 12 * splits))
            cycles[Tiling(block, width, splits)] = (
                jobs.whole / jobs.blocks * tile + bool(jobs.rest) * last
            )
    return min(cycles, key=cycles.__getitem__)
