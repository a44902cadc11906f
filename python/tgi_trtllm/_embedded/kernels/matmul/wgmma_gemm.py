"""Launches `wgmma_gemm.cu`, for a few tokens times a small weight."""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.matmul.sizes import MIXED_TILE_TOKENS
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout
from tgi_trtllm._embedded.kernels.operands import BlockScaled, Glu

_STEP = 128
"""The inputs of a stage."""


class Tiling(NamedTuple):
    tokens: int
    warpgroups: int
    """Each has 64 rows."""
    ahead: int
    """Stages in flight."""
    splits: int

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    def shared_bytes(self, bits: int) -> int:
        inputs = (self.ahead + 2) * self.tokens * _STEP * 2
        weights = (self.ahead + 1) * self.rows * (_STEP * bits // 8 + 16)
        return max(inputs + weights, 4 * self.tokens * (self.rows + 4))


@cache
def _tiling(gpu: Gpu, layout: Layout, tokens: int) -> Tiling:
    """Measured on an H100."""
    # Reading the weight is the limit, so the inputs are split until the blocks fill the GPU twice.
    warpgroups = 1 if layout.rows <= 32 * gpu.processors else 2
    blocks = -(-layout.rows // (64 * warpgroups))
    most = 2 if (tokens, warpgroups) == (64, 1) else 4
    fitting = min(2 * gpu.processors // blocks, layout.inputs // 512, most)
    splits = 1 << max(fitting.bit_length() - 1, 0)
    return Tiling(tokens, warpgroups, 3 if tokens < 64 and layout.bits == 4 else 2, splits)


def wgmma_gemm(
    gpu: Gpu, x: Tensor, weight: BlockScaled, bias: Tensor | None, glu: Glu | None
) -> Tensor:
    """For up to the last of `MIXED_TILE_TOKENS`."""
    layout, tokens = Layout.of(weight, x.dtype, glu), len(x)
    tiling = _tiling(gpu, layout, next(size for size in MIXED_TILE_TOKENS if size >= tokens))
    output = x.new_empty(tokens, layout.outputs)
    grid = tiling.splits, -(-layout.rows // tiling.rows)
    _kernel(gpu, layout, tiling)(grid, x, *weight.tensors, bias, output, tokens)
    return output


@cache
def _kernel(gpu: Gpu, layout: Layout, tiling: Tiling) -> Kernel:
    constants = layout.constants | {name.upper(): value for name, value in tiling._asdict().items()}
    constants["STEP"] = _STEP
    threads, shared_bytes = 128 * tiling.warpgroups, tiling.shared_bytes(layout.bits)
    return Kernel(gpu, "matmul/wgmma_gemm.cu", constants, threads, shared_bytes, (tiling.tokens,))
