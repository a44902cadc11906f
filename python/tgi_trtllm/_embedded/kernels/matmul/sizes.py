"""The batch sizes, in tokens, at which another matmul kernel takes over. Measured on Hopper."""

MAX_GEMV_TOKENS = 8
GEMV_SIZES = (1, 2, MAX_GEMV_TOKENS + 1)
MIXED_TILE_TOKENS = (16, 32, 64)
"""A GEMM that widens its weight in registers is tiled for up to each of these. Past the last,
arithmetic is the limit. Only Hopper still widens in registers then, and others once into memory."""
TALL_TILE_TOKENS = 640
"""Up to here, tiles of 192 rows fill the GPU better with a weight that they divide."""
SMALL_MATMUL_TOKENS = MIXED_TILE_TOKENS[-1]
"""With a weight as small as a router's, a matmul is all latency. Up to here, GEMVs side by side
have less of it than cuBLAS."""
ROW_SCALED_FROM = 257
"""Below this, an unscaled FP8 GEMM and a pass that scales it beat the GEMM that applies row and
column scales itself."""
W8A8_BLOCK_INPUTS = 128
"""Not a batch size: the inputs whose FP8 products are summed before a block's scale is applied."""


def most_tiles(rows: int, groups: int, size: int) -> int:
    """Of a grouped GEMM. At worst, every group leaves its last tile all but empty."""
    return (rows + min(groups, rows) * (size - 1)) // size
