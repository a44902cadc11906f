"""Cuts and joins `BlockScaled` weights without widening them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from math import gcd
from typing import cast

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import BlockScaled, Weight
from tgi_trtllm._embedded.weights.tensors import ALL, stack
from tgi_trtllm._errors import UserError

NARROWEST_BLOCK = 16


def whole_row(columns: int) -> int:
    """The width of a block that spans it."""
    return max(1 << (columns - 1).bit_length(), NARROWEST_BLOCK)


def cut(weight: BlockScaled, slices: tuple[slice, ...]) -> BlockScaled:
    """Blocks shrink where an edge cuts through them, and to a width that is a power of two."""
    shape, (height, width), per_value = (
        weight.shape,
        weight.block,
        weight.shape[-1] // weight.values.shape[-1],
    )
    *_, row_slice, column_slice = (*slices, ALL, ALL, ALL)[: len(shape)]
    rows, columns = range(shape[-2])[row_slice], range(shape[-1])[column_slice]
    if columns.start % per_value or columns.stop % per_value:
        raise UserError("4-bit weights cannot be shared between so many ranks. Lower --num-shard.")
    own_height, own_width = gcd(height, rows.start, len(rows)), whole_row(len(columns))
    if columns.start // width < columns[-1] // width:
        own_width = gcd(width, columns.start, own_width)
    down = torch.arange(rows.start, rows.stop, own_height) // height
    across = torch.arange(columns.start, columns.stop, own_width) // width

    def blocks(tensor: Tensor) -> Tensor:
        if (
            tensor.shape[-2:] == (len(down), len(across))
            and (own_height, own_width) == weight.block
        ):
            return tensor
        return _as_bytes(lambda x: x[..., down[:, None], across], tensor)

    return BlockScaled(
        weight.values[..., row_slice, columns.start // per_value : columns.stop // per_value],
        blocks(weight.scales),
        (own_height, own_width),
        None if weight.zeros is None else blocks(weight.zeros),
        None if weight.row_scales is None else weight.row_scales[..., row_slice, :],
    )


def kind_of(weight: Weight) -> Hashable:
    """Weights can be joined if this is equal: their encodings and their blocks' widths."""
    if isinstance(weight, Tensor):
        return weight.dtype
    return *(x is not None and x.dtype for x in weight.tensors), weight.block[1]


def join(weights: Sequence[BlockScaled], *, axis: int = -2) -> BlockScaled | None:
    """By rows, or by experts. None if their kinds differ."""
    if len(set(map(kind_of, weights))) > 1:
        return None
    if len(weights) == 1:
        return weights[0]
    height = gcd(*(one.block[0] for one in weights))
    weights = [with_height(one, height) for one in weights]
    values, scales, zeros, row_scales = (
        None if tensors[0] is None else _as_bytes(lambda *all: torch.cat(all, axis), *tensors)
        for tensors in zip(*(one.tensors for one in weights), strict=True)
    )
    return replace(weights[0], values=values, scales=scales, zeros=zeros, row_scales=row_scales)  # type: ignore[arg-type]


def concatenate(weights: Sequence[Weight], *, axis: int = -2) -> Weight:
    """The same, for weights of one kind, which may be dense."""
    if isinstance(weights[0], Tensor):
        return stack(cast(list[Tensor], list(weights)), axis)
    return cast(BlockScaled, join(cast(Sequence[BlockScaled], weights), axis=axis))


def with_height(weight: BlockScaled, height: int) -> BlockScaled:
    """Only 8-bit weights have blocks of several rows, and those have no zeros."""
    if (repeats := weight.block[0] // height) == 1:
        return weight
    scales = weight.scales.repeat_interleave(repeats, dim=-2)
    return replace(weight, scales=scales, block=(height, weight.block[1]))


def _as_bytes(move: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """PyTorch's indexing and joining kernels do not all take FP8."""
    if (first := tensors[0]).itemsize > 1:
        return move(*tensors)
    return move(*(tensor.view(torch.uint8) for tensor in tensors)).view(first.dtype)
