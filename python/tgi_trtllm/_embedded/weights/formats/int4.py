"""4-bit integer weights, with a scale and a zero for each group of inputs. Every tool packs eight
of them into an int32, each in its own way, and all are repacked as they load."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import BlockScaled
from tgi_trtllm._embedded.weights.formats.scaled import ScaledFormat
from tgi_trtllm._embedded.weights.tensors import ALL, MissingTensor, Part, Tensors, Unreadable

Packing = Literal["awq", "gptq", "gptq_v2"]

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where each of eight outputs lies in their word."""
_MIDDLE = 8
_SYMMETRIC_WORDS = (0x77777777, 0x88888888 - 2**32)
"""Eight zeros of a symmetric weight, as GPTQ's two conventions store them."""
ACTIVATION_ORDER = "groups its inputs in activation order (desc_act, or actorder group)"


@dataclass(frozen=True)
class QweightFormat(ScaledFormat):
    """AWQ and GPTQ. Their tensors have the inputs first."""

    packing: Packing
    group_sizes: frozenset[int]
    symmetric: bool
    """Whether the config says so. Some symmetric checkpoints name the wrong convention, which the
    kernels that they were made for never notice."""

    suffixes = ("qweight", "qzeros", "scales", "g_idx")

    def stores(self, tensors: Tensors, name: str) -> bool:
        return tensors.has(name.removesuffix("weight") + "qweight")

    def read(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> BlockScaled:
        module, (outputs, inputs) = name.removesuffix(".weight"), shape
        group = _group_size(tensors, f"{module}.scales", 0, inputs, self.group_sizes)
        groups, words = -(-inputs // group), -(-outputs // 8)
        order = tensors.find(f"{module}.g_idx")
        if order is not None and not torch.equal(order.long(), torch.arange(inputs) // group):
            raise Unreadable(ACTIVATION_ORDER)

        packed = tensors.view(f"{module}.qzeros", (groups, words), torch.int32)
        zeros = _nibbles(packed.to(tensors.device))
        if self.symmetric and any(packed.eq(word).all() for word in _SYMMETRIC_WORDS):
            zeros.fill_(_MIDDLE)
        elif self.packing == "awq":
            zeros = zeros[..., _AWQ_NIBBLES]
        elif self.packing == "gptq":
            zeros = (zeros + 1) & 15
        values = torch.empty(outputs, inputs // 2, dtype=torch.uint8, device="meta")
        scales = tensors.view(f"{module}.scales", (groups, outputs)).T
        return BlockScaled(values, scales, (1, group), zeros.flatten(1)[:, :outputs].T)

    def read_share(self, tensors: Tensors, part: Part) -> BlockScaled:
        share, (outputs, inputs) = super().read_share(tensors, part), part.shape
        name, slices = part.name.removesuffix("weight") + "qweight", (*part.slices, ALL, ALL)
        rows, columns = range(outputs)[slices[0]], range(inputs)[slices[1]]
        if self.packing == "awq":
            saved = tensors.view(name, (inputs, -(-outputs // 8)), torch.int32)
            words = saved[slices[1], _words(rows)].to(tensors.device)
            codes = _nibbles(words)[..., _AWQ_NIBBLES].flatten(1).narrow(1, rows[0] % 8, len(rows))
            return replace(share, values=(codes[::2] | codes[1::2] << 4).T)
        saved = tensors.view(name, (-(-inputs // 8), outputs), torch.int32)
        pairs = _bytes(saved[_words(columns), slices[0]].to(tensors.device).T)
        return replace(share, values=pairs.narrow(1, columns[0] % 8 // 2, len(columns) // 2))


@dataclass(frozen=True)
class PackedFormat(ScaledFormat):
    """compressed-tensors' `pack-quantized`, whose values and zeros both have 8 added. It packs
    W8A16 too, with 128 added."""

    group_sizes: frozenset[int]

    suffixes = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape")

    def stores(self, tensors: Tensors, name: str) -> bool:
        saved = tensors.find(f"{name}_packed")
        return saved is not None and saved.dtype == torch.int32

    def read(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> BlockScaled:
        *experts, outputs, inputs = shape
        group = _group_size(tensors, f"{name}_scale", -1, inputs, self.group_sizes)
        rows, groups = shape[:-1], -(-inputs // group)
        scales = tensors.view(f"{name}_scale", (*rows, groups))
        saved = tensors.find(f"{name}_packed")
        if saved is not None and saved.shape == (*rows, -(-inputs // 4)):
            return BlockScaled(_bytes(saved)[..., :inputs].view(torch.int8), scales, (1, group))
        values = tensors.view(f"{name}_packed", (*rows, -(-inputs // 8)), torch.int32)
        zeros = torch.full((*rows, groups), _MIDDLE, dtype=torch.uint8)
        if tensors.has(f"{name}_zero_point"):
            packed = *experts, -(-outputs // 8), groups
            words = tensors.view(f"{name}_zero_point", packed, torch.int32)
            zeros = _nibbles(words.mT).flatten(-2)[..., :outputs].mT
        return BlockScaled(_bytes(values)[..., : inputs // 2], scales, (1, group), zeros)

    def read_share(self, tensors: Tensors, part: Part) -> BlockScaled:
        share = super().read_share(tensors, part)
        return replace(share, values=share.values ^ -128) if share.encoding == "int8" else share


def _group_size(tensors: Tensors, name: str, axis: int, inputs: int, sizes: frozenset[int]) -> int:
    """Layers may differ in it, and a last group may be short. So it is the declared size that gives
    as many groups as there are scales."""
    if (scales := tensors.find(name)) is None or scales.dim() < 2:
        raise MissingTensor(name)
    groups = scales.shape[axis]
    fitting = {size for size in sizes if -(-inputs // size) == groups}
    if groups > 1 and len(fitting) != 1:
        raise Unreadable(f"has {groups} groups of {inputs} inputs in {name}, not as it declares")
    return inputs if groups <= 1 else min(fitting)


def _words(values: range) -> slice:
    """Those that hold these 4-bit values."""
    return slice(values.start // 8, -(-values.stop // 8))


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _nibbles(words: Tensor) -> Tensor:
    """uint8 [..., words, 8], from the low bits up."""
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).view(*words.shape, 8)
