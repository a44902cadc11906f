"""Matmuls in plain PyTorch. A weight is [outputs, inputs], with a scale for each output if FP8."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.norm_act.reference import materialize, quantize_rows
from tgi_trtllm._embedded.kernels.operands import Activations, BlockScaled, Gated, Glu, Weight

MAX_GEMV_TOKENS = 4
W8A16_TILE_TOKENS = 16
"""The W8A16 kernel is compiled for this many tokens, and for each doubling."""
ROW_SCALED_FROM = 257
"""Below this many tokens, an unscaled FP8 GEMM and a pass that scales it beat the GEMM that applies
row and column scales itself."""
DEQUANTIZED_FROM = 65
"""From this many tokens, a block-scaled weight is widened once, for cuBLAS."""
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def gemv(
    x: Activations,
    weight: Weight,
    bias: Tensor | None,
    scale: Tensor | None = None,
    *,
    glu: Glu | None = None,
    add_to: Tensor | None = None,
) -> Tensor:
    """For up to `MAX_GEMV_TOKENS`. `glu` is applied to the result; `add_to` receives it."""
    if isinstance(weight, BlockScaled):
        y = block_scaled_gemm(x, weight, bias)
    elif scale is None:
        y = functional.linear(materialize(x), weight, bias)
    else:
        y = w8a16_gemm(x, weight, bias, scale)
    y = materialize(Gated(y, glu)) if glu else y
    return y if add_to is None else add_to.add_(y)


def w8a16_gemm(x: Activations, weight: Tensor, bias: Tensor | None, scale: Tensor) -> Tensor:
    """FP8 weights, and activations as they are."""
    x = materialize(x)
    return _add_bias(functional.linear(x.float(), weight.float()) * scale, bias).to(x.dtype)


def w8a8_gemm(x: Activations, weight: Tensor, bias: Tensor | None, scale: Tensor) -> Tensor:
    """FP8 weights, and activations rounded to FP8 with a scale for each token."""
    x = materialize(x)
    values, token_scales = quantize_rows(x)
    sums = functional.linear(values.float(), weight.float())
    return _add_bias(sums * token_scales[:, None] * scale, bias).to(x.dtype)


def block_scaled_gemm(x: Activations, weight: BlockScaled, bias: Tensor | None) -> Tensor:
    x = materialize(x)
    return functional.linear(x, dequantize(weight, x.dtype), bias)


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


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias
