"""Activations, as the kernels take them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 1e-12
"""Keeps a row of zeros from being divided by zero."""


class Quantized(NamedTuple):
    """Values within FP8's range, with one float32 scale for each row."""

    values: Tensor
    scale: Tensor


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm."""

    weight: Tensor
    eps: float


@dataclass(slots=True)
class Residual:
    """The residual stream. An addition may wait in `pending` for the next norm to fuse it."""

    value: Tensor
    pending: Tensor | None = None

    def add(self, update: Tensor) -> None:
        self.settle()
        self.pending = update

    def settle(self) -> Tensor:
        """The stream's current value. Later layers overwrite it."""
        if self.pending is not None:
            self.value += self.pending
            self.pending = None
        return self.value


class Normed(NamedTuple):
    """The stream after a norm, not yet computed."""

    stream: Residual
    norm: Norm


class Gated(NamedTuple):
    """SwiGLU of a tensor's two halves, gate and up, not yet computed."""

    gate_up: Tensor


Activations = Tensor | Normed | Gated
"""A matmul's input, [tokens, channels]. What is not yet computed can be fused into its kernel."""


def source_of(x: Activations) -> Tensor:
    """The tensor that `x` is made from, which has its length, dtype and device."""
    if isinstance(x, Normed):
        return x.stream.value
    return x.gate_up if isinstance(x, Gated) else x
