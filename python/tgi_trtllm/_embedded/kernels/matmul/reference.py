"""Matmuls in plain PyTorch. A weight is [outputs, inputs], with a scale for each output if FP8."""

from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.norm_act.reference import materialize, quantize_rows
from tgi_trtllm._embedded.kernels.operands import Activations, Gated

MAX_GEMV_TOKENS = 4
W8A16_TILE_TOKENS = 16
"""The W8A16 kernel is compiled for this many tokens, and for each doubling."""
ROW_SCALED_FROM = 257
"""Below this many tokens, an unscaled FP8 GEMM and a pass that scales it beat the GEMM that applies
row and column scales itself."""


def gemv(
    x: Activations,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None = None,
    *,
    gated: bool = False,
    add_to: Tensor | None = None,
) -> Tensor:
    """For up to `MAX_GEMV_TOKENS`. `gated` applies SwiGLU to the result; `add_to` receives it."""
    if scale is None:
        y = functional.linear(materialize(x), weight, bias)
    else:
        y = w8a16_gemm(x, weight, bias, scale)
    y = materialize(Gated(y)) if gated else y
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


def _add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + bias
