"""Matmuls in plain PyTorch. A weight is [outputs, inputs]."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.norm_act.reference import materialize, quantize_rows
from tgi_trtllm._embedded.kernels.operands import (
    Activations,
    BlockScaled,
    Gated,
    Glu,
    Residual,
    Weight,
)

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def gemv(
    x: Activations,
    weight: Weight,
    bias: Tensor | None,
    glu: Glu | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """For up to `MAX_GEMV_TOKENS`. `glu` is applied to the result; `add_to` receives it."""
    y = materialize(gemm(x, weight, bias, glu))
    return y if add_to is None else add_to.add_(y)


def gemm(
    x: Activations,
    weight: Weight,
    bias: Tensor | None,
    glu: Glu | None = None,
    add_to: Residual | None = None,
) -> Tensor | Gated:
    """With the activations as they are."""
    x = materialize(x)
    if isinstance(weight, BlockScaled) and weight.channel_scales is not None:
        y = _add_bias(_float32_product(x, weight), bias).to(x.dtype)
    else:
        y = functional.linear(x, dequantize(weight, x.dtype), bias)
    return defer_epilogue(y, glu, add_to)


def w8a8_gemm(
    x: Activations,
    weight: BlockScaled,
    bias: Tensor | None,
    glu: Glu | None = None,
    add_to: Residual | None = None,
) -> Tensor | Gated:
    """FP8 weights, and activations rounded to FP8 with a scale for each token. A block's inputs are
    a whole row, or a multiple of `W8A8_BLOCK_INPUTS`."""
    x = materialize(x)
    values, token_scales = quantize_rows(x)
    sums = _float32_product(values, weight)
    return defer_epilogue(_add_bias(sums * token_scales[:, None], bias).to(x.dtype), glu, add_to)


def defer_epilogue(y: Tensor, glu: Glu | None, add_to: Residual | None) -> Tensor | Gated:
    """Leaves the GLU or the addition to the next kernel."""
    if add_to:
        add_to.add(y)
    return Gated(y, glu) if glu else y


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight
    (values, scales, zeros, row_scales), (height, width) = weight.tensors, weight.block
    *_, outputs, inputs = weight.shape

    def spread(blocks: Tensor) -> Tensor:
        rows = blocks.float().repeat_interleave(height, dim=-2)[..., :outputs, :]
        return rows[..., torch.arange(inputs, device=rows.device) // width]

    if values.dtype == torch.uint8:
        codes = range(16) if zeros is not None else [*_FP4, *(-value for value in _FP4)]
        nibbles = torch.tensor(codes, dtype=torch.float32, device=values.device)
        pairs = torch.cartesian_prod(nibbles, nibbles).flip(1)
        values = functional.embedding(values.int(), pairs).flatten(-2)
    if scales.dtype == torch.uint8:
        scales = torch.exp2(scales.float() - 127)
    dense = (values.float() if zeros is None else values - spread(zeros)) * spread(scales)
    return (dense if row_scales is None else dense * row_scales).to(dtype)


def _float32_product(x: Tensor, weight: BlockScaled) -> Tensor:
    if weight.channel_scales is None:
        return functional.linear(x.float(), dequantize(weight, torch.float32))
    return functional.linear(x.float(), weight.values.float()) * weight.channel_scales


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias
