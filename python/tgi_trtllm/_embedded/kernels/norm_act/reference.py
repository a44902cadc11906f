"""RMSNorm, GLUs and FP8 rounding in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.operands import (
    FP8,
    FP8_MAX,
    GLU_ALPHA,
    GLU_LIMIT,
    MIN_SCALE,
    Activations,
    Gated,
    Norm,
    Normed,
    Quantized,
)


def materialize(x: Activations) -> Tensor:
    if isinstance(x, Normed):
        return rms_norm(x.stream.settle(), x.norm)
    if isinstance(x, Gated):
        gate, up = x.gate_up.chunk(2, dim=-1)
        if x.glu == "clamped_swiglu":
            gate, up = gate.clamp(max=GLU_LIMIT), up.clamp(-GLU_LIMIT, GLU_LIMIT)
            return gate * torch.sigmoid(GLU_ALPHA * gate) * (up + 1)
        if x.glu == "geglu":
            return functional.gelu(gate, approximate="tanh") * up
        return functional.silu(gate) * up
    return x


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    return (unit_rms(x, norm.eps).to(norm.weight.dtype) * norm.weight).to(x.dtype)


def unit_rms(x: Tensor, eps: float) -> Tensor:
    """RMSNorm without a weight, in float32."""
    upcast = x.float()
    return upcast * torch.rsqrt(upcast.square().mean(dim=-1, keepdim=True) + eps)


def add_normed(
    stream: Tensor, branches: Sequence[tuple[Tensor, Norm | None]], norm: Norm, scale: float = 1.0
) -> None:
    """Adds the norm of one branch, or of the sum of two that have norms of their own, to the
    stream. Then it scales the stream."""
    first, *second = (x if own is None else rms_norm(x, own) for x, own in branches)
    stream.add_(rms_norm(sum(second, first), norm)).mul_(scale)


def quantize_rows(x: Tensor) -> Quantized:
    upcast = x.float()
    scale = (upcast.abs().amax(dim=-1) / FP8_MAX).clamp(min=MIN_SCALE)
    return Quantized((upcast / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale)
