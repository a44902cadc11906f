"""Matmuls on the GPU: Triton while reading the weight is the limit, and cuBLAS beyond."""

from functools import cache

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.matmul.block_scaled import block_scaled_gemm
from tgi_trtllm._embedded.kernels.matmul.fused_gemv import gemv
from tgi_trtllm._embedded.kernels.matmul.reference import ROW_SCALED_FROM
from tgi_trtllm._embedded.kernels.matmul.w8a16 import split_k_sums
from tgi_trtllm._embedded.kernels.norm_act.triton import quantize, rescale
from tgi_trtllm._embedded.kernels.operands import FP8, Activations, source_of

__all__ = ["block_scaled_gemm", "gemv", "w8a8_gemm", "w8a16_gemm"]


def w8a16_gemm(
    gpu: Gpu, x: Activations, weight: Tensor, bias: Tensor | None, scale: Tensor
) -> Tensor:
    values, token_scales = quantize(gpu, x, torch.float16)
    sums = split_k_sums(gpu, values, weight)
    return rescale(gpu, sums, (token_scales, scale), bias, source_of(x).dtype)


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
