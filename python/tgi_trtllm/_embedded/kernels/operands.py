"""Activations and weights, as the kernels take them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_SCALE = 1e-12
"""Keeps a row of zeros from being divided by zero."""

Glu = Literal["swiglu", "geglu", "clamped_swiglu"]
"""GeGLU has GELU's tanh form. The clamped SwiGLU is gpt-oss's."""
GLU_ALPHA, GLU_LIMIT = 1.702, 7.0
"""Of the clamped SwiGLU."""
Encoding = Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"]


class Quantized(NamedTuple):
    """Values within FP8's range, with one float32 scale for each row."""

    values: Tensor
    scale: Tensor


@dataclass(frozen=True, slots=True)
class Norm:
    """RMSNorm."""

    weight: Tensor
    """In the activations' type, or float32."""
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
    """A GLU of a tensor's two halves, gate and up, not yet computed."""

    gate_up: Tensor
    glu: Glu = "swiglu"


Activations = Tensor | Normed | Gated
"""A matmul's input, [tokens, channels]. What is not yet computed can be fused into its kernel."""


def source_of(x: Activations) -> Tensor:
    """The tensor that `x` is made from, which has its length, dtype and device."""
    if isinstance(x, Normed):
        return x.stream.value
    return x.gate_up if isinstance(x, Gated) else x


@dataclass(frozen=True, slots=True)
class BlockScaled:
    """A weight of [..., outputs, inputs] in 8 or 4 bits, with a scale for each block."""

    values: Tensor
    """FP8 or int8, or uint8 for pairs of 4-bit values, the even input in the low nibble. Those are
    integers if there are `zeros`, and FP4 (E2M1) if not."""
    scales: Tensor
    """[..., blocks down, blocks across]: floating point, or uint8 for powers of two (E8M0)."""
    block: tuple[int, int]
    """The outputs and the inputs that share a scale. Kernels need a power of two from 16 inputs."""
    zeros: Tensor | None = None
    """uint8, one for each scale: the integer that stands for zero."""
    row_scales: Tensor | None = None
    """float32 [..., outputs, 1]: a second factor."""

    @property
    def shape(self) -> torch.Size:
        *rest, columns = self.values.shape
        return torch.Size((*rest, columns * (2 if self.values.dtype == torch.uint8 else 1)))

    @property
    def encoding(self) -> Encoding:
        if self.values.dtype != torch.uint8:
            return "fp8" if self.values.dtype == FP8 else "int8"
        if self.zeros is not None:
            return "int4"
        return "nvfp4" if self.scales.dtype == FP8 else "mxfp4"

    @property
    def channel_scales(self) -> Tensor | None:
        """[..., outputs], if it has 8 bits and just one scale for each output."""
        is_by_channel = self.block[0] == 1 and self.scales.shape[-1] == 1
        return self.scales[..., 0] if is_by_channel and self.values.dtype != torch.uint8 else None

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return self.values, self.scales, self.zeros, self.row_scales

    def map(self, change: Callable[[Tensor], Tensor]) -> "BlockScaled":
        values, scales = change(self.values), change(self.scales)
        zeros, rows = (None if x is None else change(x) for x in (self.zeros, self.row_scales))
        return BlockScaled(values, scales, self.block, zeros, rows)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, expert: int | None) -> "BlockScaled":
        return self.map(lambda tensor: tensor[expert])


Weight = Tensor | BlockScaled
