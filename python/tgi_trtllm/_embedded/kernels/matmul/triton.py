"""Chooses a matmul's kernel: ours while reading the weight is the limit, and cuBLAS beyond."""

from functools import cache

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.matmul import block_scaled, fused_gemv
from tgi_trtllm._embedded.kernels.matmul.mma_gemv import mma_gemv
from tgi_trtllm._embedded.kernels.matmul.sizes import MIXED_TILE_TOKENS, ROW_SCALED_FROM
from tgi_trtllm._embedded.kernels.matmul.weight_layout import Layout
from tgi_trtllm._embedded.kernels.matmul.wgmma_gemm import wgmma_gemm
from tgi_trtllm._embedded.kernels.norm_act.triton import materialize, quantize, rescale
from tgi_trtllm._embedded.kernels.operands import (
    FP8,
    Activations,
    BlockScaled,
    Gated,
    Glu,
    Weight,
    source_of,
)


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


def block_scaled_gemm(
    gpu: Gpu, x: Activations, weight: BlockScaled, bias: Tensor | None, glu: Glu | None = None
) -> Tensor | Gated:
    x = materialize(gpu, x)
    fits = len(x) <= MIXED_TILE_TOKENS[-1] and Layout.of(weight, x.dtype, glu).suits(gpu)
    if gpu.has_wgmma and fits:
        return wgmma_gemm(gpu, x, weight, bias, glu)
    y = block_scaled.gemm(gpu, x, weight, bias)
    return Gated(y, glu) if glu else y


def w8a8_gemm(
    gpu: Gpu, x: Activations, weight: Tensor, bias: Tensor | None, scale: Tensor
) -> Tensor:
    dtype = source_of(x).dtype
    values, token_scales = quantize(gpu, x, FP8)
    if gpu.is_hopper and dtype == torch.bfloat16 and len(values) >= ROW_SCALED_FROM:
        scales = token_scales[:, None], scale[None, :]
        return torch._scaled_mm(
            values, weight.T, *scales, bias, out_dtype=dtype, use_fast_accum=True
        )
    return rescale(gpu, _unscaled_sums(values, weight)[None], (token_scales, scale), bias, dtype)


def _unscaled_sums(values: Tensor, weight: Tensor) -> Tensor:
    one = _one(values.device)
    return torch._scaled_mm(
        values, weight.T, one, one, out_dtype=torch.float32, use_fast_accum=True
    )


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)
