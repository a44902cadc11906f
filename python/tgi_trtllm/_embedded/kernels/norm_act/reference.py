"""RMSNorm, SwiGLU and FP8 rounding in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.operands import (
    FP8,
    FP8_MAX,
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
        return functional.silu(gate) * up
    return x


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    upcast = x.float()
    scaled = upcast * torch.rsqrt(upcast.square().mean(dim=-1, keepdim=True) + norm.eps)
    return scaled.to(x.dtype) * norm.weight


def quantize_rows(x: Tensor) -> Quantized:
    upcast = x.float()
    scale = (upcast.abs().amax(dim=-1) / FP8_MAX).clamp(min=MIN_SCALE)
    return Quantized((upcast / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale)
