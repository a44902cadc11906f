"""Launches `wgmma_gemm.cu`, for experts, and for a few tokens times a small weight."""

from functools import cache
from typing import NamedTuple

from torch import Tensor

from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.matmul.sizes import MIXED_TILE_TOKENS, most_tiles
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout
from tgi_trtllm._embedded.kernels.operands import BlockScaled, Glu


class Tiling(NamedTuple):
    tokens: int
    warpgroups: int
    """Each has 64 rows."""
    step: int
    """Inputs in a stage."""
    ahead: int
    """Stages in flight."""
    splits: int = 1
    resident: int = 1
    """The blocks that must fit a multiprocessor's registers."""
    widths: int = 1
    """Its loop is compiled for this many equal steps up to `tokens`."""

    @property
    def rows(self) -> int:
        return 64 * self.warpgroups

    def shared_bytes(self, bits: int) -> int:
        inputs = (self.ahead + 2) * self.tokens * self.step * 2
        weights = (self.ahead + 1) * self.rows * (self.step * bits // 8 + 16)
        return max(inputs + weights, 4 * self.tokens * (self.rows + 4)) + 4 * self.tokens


@cache
def _dense_tiling(gpu: Gpu, layout: Layout, tokens: int) -> Tiling:
    """Measured on an H100, as are the others."""
    # Reading the weight is the limit, so the inputs are split until the blocks fill the GPU twice.
    warpgroups = 1 if layout.rows <= 32 * gpu.processors else 2
    blocks = -(-layout.rows // (64 * warpgroups))
    most = 2 if (tokens, warpgroups) == (64, 1) else 4
    fitting = min(2 * gpu.processors // blocks, layout.inputs // 512, most)
    splits = 1 << max(fitting.bit_length() - 1, 0)
    return Tiling(tokens, warpgroups, 128, 3 if tokens < 64 and layout.bits == 4 else 2, splits, 2)


def _grouped_tiling(layout: Layout, level: int) -> Tiling:
    step = 256 if layout.bits == 8 and layout.inputs >= 1024 else 128
    is_4 = layout.bits == 4
    return (
        Tiling(16, 1, step, 2, resident=4, widths=2),
        Tiling(32, 1, 128, 2, resident=4, widths=2) if is_4 else Tiling(32, 2, 128, 2, resident=2),
        Tiling(64, 2, 128, 2, resident=2, widths=4 if is_4 else 2),
        Tiling(128, 2, 64, 2, resident=2, widths=4),
    )[level]


def wgmma_gemm(
    gpu: Gpu, x: Tensor, weight: BlockScaled, bias: Tensor | None, glu: Glu | None
) -> Tensor:
    layout, tokens = Layout.of(weight, x.dtype, glu), len(x)
    tiling = _dense_tiling(gpu, layout, next(size for size in MIXED_TILE_TOKENS if size >= tokens))
    output = x.new_empty(tokens, layout.outputs)
    grid = -(-tokens // tiling.tokens) * tiling.splits, -(-layout.rows // tiling.rows)
    _kernel(gpu, layout, tiling)(grid, x, *weight.tensors, bias, None, None, output, tokens)
    return output


def grouped_wgmma_gemm(
    gpu: Gpu,
    groups: tuple[Tensor, Tensor],
    top_k: int,
    level: int,
    x: Tensor,
    weight: BlockScaled,
    bias: Tensor | None,
    glu: Glu | None,
) -> Tensor:
    """See `_gemm` in `moe/grouped.py`."""
    layout, (experts, tokens) = Layout.of(weight, x.dtype, glu), groups[0].shape
    tiling, output = _grouped_tiling(layout, level), x.new_empty(tokens * top_k, layout.outputs)
    grid = -(-layout.rows // tiling.rows), most_tiles(len(output), experts, tiling.tokens)
    kernel = _kernel(gpu, layout, tiling, experts, top_k)
    kernel(grid, x, *weight.tensors, bias, *groups, output, tokens)
    return output


@cache
def _kernel(gpu: Gpu, layout: Layout, tiling: Tiling, experts: int = 0, top_k: int = 1) -> Kernel:
    constants = layout.constants | {"EXPERTS": experts, "TOP_K": top_k}
    constants |= {name.upper(): value for name, value in tiling._asdict().items()}
    narrowest = tiling.tokens // tiling.widths
    return Kernel(
        gpu,
        "matmul/wgmma_gemm.cu",
        constants,
        128 * tiling.warpgroups,
        tiling.shared_bytes(layout.bits),
        tuple(range(narrowest, tiling.tokens + 1, narrowest)),
    )
