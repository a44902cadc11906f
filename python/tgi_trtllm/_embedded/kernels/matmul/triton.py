"""Chooses a matmul's kernel by the weight, the number of tokens and the GPU."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.matmul import block_scaled, fused_gemv, tma_gemm
from tgi_trtllm._embedded.kernels.matmul.mma_gemv import mma_gemv
from tgi_trtllm._embedded.kernels.matmul.reference import defer_epilogue
from tgi_trtllm._embedded.kernels.matmul.sizes import (
    MIXED_TILE_TOKENS,
    ROW_SCALED_FROM,
    SMALL_MATMUL_TOKENS,
)
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout
from tgi_trtllm._embedded.kernels.matmul.wgmma_gemm import wgmma_gemm
from tgi_trtllm._embedded.kernels.norm_act.triton import materialize, quantize, rescale
from tgi_trtllm._embedded.kernels.operands import (
    FP8,
    Activations,
    BlockScaled,
    Gated,
    Glu,
    Residual,
    Weight,
    source_of,
)

_FEW_ROWS = 256


def gemv(
    gpu: Gpu,
    x: Activations,
    weight: Weight,
    bias: Tensor | None,
    glu: Glu | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    source = source_of(x)
    layout = Layout.of(weight, source.dtype, glu)
    # For one token, only unpacking 4 bits takes so much arithmetic that tensor cores help.
    if layout.suits(gpu) and (len(source) > 1 or layout.bits == 4):
        return mma_gemv(gpu, x, weight, bias, glu, add_to)
    return fused_gemv.gemv(gpu, x, weight, bias, glu, add_to)


def gemm(
    gpu: Gpu,
    x: Activations,
    weight: Weight,
    bias: Tensor | None,
    glu: Glu | None = None,
    add_to: Residual | None = None,
) -> Tensor | Gated:
    x = materialize(gpu, x)
    if isinstance(weight, Tensor) and len(weight) <= _FEW_ROWS and len(x) <= SMALL_MATMUL_TOKENS:
        return fused_gemv.gemv(
            gpu, x, weight, bias, glu, add_to.settle() if add_to else None, fused_gemv.SMALL
        )
    layout = Layout.of(weight, x.dtype, glu)
    if tma_gemm.is_fastest(gpu, layout, len(x)):
        return tma_gemm.gemm(gpu, x, weight, bias, layout, add_to)
    if isinstance(weight, Tensor):
        return defer_epilogue(functional.linear(x, weight, bias), glu, add_to)
    if gpu.has_wgmma and layout.suits(gpu) and len(x) <= MIXED_TILE_TOKENS[-1]:
        return defer_epilogue(wgmma_gemm(gpu, x, weight, bias, glu), None, add_to)
    return defer_epilogue(block_scaled.gemm(gpu, x, weight, bias), glu, add_to)


def w8a8_gemm(
    gpu: Gpu,
    x: Activations,
    weight: BlockScaled,
    bias: Tensor | None,
    glu: Glu | None = None,
    add_to: Residual | None = None,
) -> Tensor | Gated:
    dtype, scale = source_of(x).dtype, weight.channel_scales
    layout = Layout.of(weight, dtype, glu)._replace(encoding="w8a8")
    if scale is None and not tma_gemm.suits(gpu, layout):  # No other kernel takes blocks so.
        return gemm(gpu, x, weight, bias, glu, add_to)
    values, token_scales = quantize(gpu, x, FP8)
    if scale is None or tma_gemm.is_fastest(gpu, layout, len(values)):
        return tma_gemm.gemm(gpu, values, weight, bias, layout, add_to, token_scales)
    if gpu.is_hopper and dtype == torch.bfloat16 and len(values) >= ROW_SCALED_FROM:
        operands = values, weight.values.T, token_scales[:, None], scale[None, :]
        y = torch._scaled_mm(*operands, bias, out_dtype=dtype, use_fast_accum=True)
    else:
        sums = _unscaled_sums(values, weight.values)
        y = rescale(gpu, sums[None], (token_scales, scale), bias, dtype)
    return defer_epilogue(y, glu, add_to)


def _unscaled_sums(values: Tensor, weight: Tensor) -> Tensor:
    one = _one(values.device)
    return torch._scaled_mm(
        values, weight.T, one, one, out_dtype=torch.float32, use_fast_accum=True
    )


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
