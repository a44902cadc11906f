"""Reads 8-bit checkpoints, and multiplies by FP8 weights, in large steps with FP8 activations."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.matmul import w8a8_gemm
from tgi_trtllm._embedded.kernels.matmul.sizes import ROW_SCALED_FROM, W8A8_BLOCK_INPUTS
from tgi_trtllm._embedded.kernels.norm_act.reference import quantize_rows
from tgi_trtllm._embedded.kernels.operands import (
    FP8,
    Activations,
    BlockScaled,
    Glu,
    Residual,
    source_of,
)
from tgi_trtllm._embedded.weights.blocks import whole_row
from tgi_trtllm._embedded.weights.formats.scaled import (
    BlockScaledLinear,
    ScaledFormat,
    for_each_row,
    scale_name,
)
from tgi_trtllm._embedded.weights.linear import Linear, Quantizer
from tgi_trtllm._embedded.weights.tensors import Part, Tensors, Unreadable
from tgi_trtllm._errors import UserError

_ALIGNMENT = 16
"""cuBLAS needs both sides of an FP8 weight to be multiples of this."""


@dataclass(frozen=True)
class Fp8Linear(BlockScaledLinear):
    """With a scale for each channel."""

    unrounded_tokens: ClassVar[int] = 32
    """Up to here, reading the weight is the limit, so FP8 activations would gain no speed."""
    kernel_sizes = (*BlockScaledLinear.kernel_sizes, unrounded_tokens + 1, ROW_SCALED_FROM)

    def multiply(
        self, x: Activations, batch: Batch, glu: Glu | None = None, add_to: Residual | None = None
    ) -> Activations:
        if self.rounds(x, batch):
            return w8a8_gemm(batch.gpu, x, self.weight, self.bias, glu, add_to)
        return super().multiply(x, batch, glu, add_to)

    def rounds(self, x: Activations, batch: Batch) -> bool:
        """Whether the activations are rounded to FP8 too."""
        return batch.round_activations or len(source_of(x)) > self.unrounded_tokens


@dataclass(frozen=True)
class BlockFp8Linear(Fp8Linear):
    """Its checkpoints tend to bring an MTP head, and only steps that do not round may speculate."""

    unrounded_tokens = 128
    kernel_sizes = (*BlockScaledLinear.kernel_sizes, unrounded_tokens + 1)


def by_channel(values: Tensor, scales: Tensor) -> BlockScaled:
    return BlockScaled(values, scales[..., None], (1, whole_row(values.shape[-1])))


def _quantize_linear(
    linear: type[BlockScaledLinear], weight: Tensor, bias: Tensor | None
) -> Linear | None:
    """None for a shape that FP8 kernels do not take."""
    if not _is_aligned(weight):
        return None
    return linear(by_channel(*quantize_rows(weight)), bias)


def _quantize_experts(weight: Tensor) -> BlockScaled:
    # One at a time, since a layer of them in float32 may not fit.
    values, scales = zip(*map(quantize_rows, weight), strict=True)
    stacked = torch.stack([one.view(torch.uint8) for one in values]).view(FP8)
    return by_channel(stacked, torch.stack(scales))


W8A8 = Quantizer(partial(_quantize_linear, Fp8Linear), _quantize_experts, rounds_activations=True)
W8A16 = Quantizer(partial(_quantize_linear, BlockScaledLinear), _quantize_experts)


@dataclass(frozen=True)
class EightBitFormat(ScaledFormat):
    """Reads INT8 and any FP8 type, scaled by tensor, channel or block."""

    has_fp8: bool
    """Whether the device multiplies FP8 values, and may."""
    block: tuple[int, int] | None = None
    """The rows and columns that share a scale, in a checkpoint quantized by blocks."""
    rounds_for_blocks: bool = False
    """Whether that checkpoint asks for FP8 activations, and the device has the kernel."""

    suffixes = ("weight", "weight_scale", "weight_scale_inv", "weight_zero_point", "weight_shape")

    def stores(self, tensors: Tensors, name: str) -> bool:
        saved = tensors.find(name)
        return saved is not None and saved.itemsize == 1 and saved.dtype.is_signed

    def load(self, tensors: Tensors, parts: Sequence[Part], bias: Tensor | None) -> Linear | None:
        linear = super().load(tensors, parts, bias)
        return self.linear(linear.weight, bias) if isinstance(linear, BlockScaledLinear) else None

    def linear(self, weight: BlockScaled, bias: Tensor | None) -> Linear:
        values, scales = weight.values, weight.scales
        if self.has_fp8 and values.dtype == FP8 and _is_aligned(values):
            if not self.block:
                each = scales[:, 0].repeat_interleave(weight.block[0])
                return Fp8Linear(by_channel(values, each), bias)
            if self.rounds_for_blocks and weight.block[1] % W8A8_BLOCK_INPUTS == 0:
                return BlockFp8Linear(weight, bias)
        return BlockScaledLinear(weight, bias)

    def read(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> BlockScaled:
        usual, saved = scale_name(tensors, name), tensors.find(name)
        scale = tensors.find(usual if tensors.has(usual) else f"{usual}_inv")
        if saved is None or scale is None or len(shape) < 2:
            raise UserError(
                f"The checkpoint's {name} has 8 bits, but no {usual} for a matrix. Check that "
                "every weight file is there."
            )
        if (zeros := tensors.find(f"{name}_zero_point")) is not None and zeros.float().any():
            raise Unreadable(f"has 8-bit weights with zero points ({name}_zero_point)")
        values, (*experts, rows, columns) = tensors.view(name, shape, saved.dtype), shape
        row = 1, whole_row(columns)
        height, width = block = self.block or row
        blocks = *experts, -(-rows // height), -(-columns // width)
        # Model Optimizer adds dimensions of one, or drops them all.
        layouts = blocks, (blocks[-2], 1, blocks[-1], 1), tuple(one for one in blocks if one > 1)
        if scale.is_floating_point():
            if self.block and scale.shape in layouts:
                return BlockScaled(values, scale.float().reshape(blocks), block)
            if (by_row := for_each_row(scale, shape)) is not None:
                return BlockScaled(values, by_row, row)
            if scale.shape in (shape[:-1], (*shape[:-1], 1)):
                return BlockScaled(values, scale.float().reshape(*shape[:-1], 1), row)
        raise Unreadable(
            f"has {scale.dtype} scales of shape {list(scale.shape)} for {name}, which are not for "
            "the tensor, each output channel, or each block that config.json declares"
        )


def _is_aligned(weight: Tensor) -> bool:
    return all(side % _ALIGNMENT == 0 for side in weight.shape)
