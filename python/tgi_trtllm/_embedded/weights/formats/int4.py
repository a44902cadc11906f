"""4-bit integer weights, with a scale and a zero for each group of inputs. Every tool packs eight
of them into an int32, each in its own way, and all are repacked as they load."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import BlockScaled
from tgi_trtllm._embedded.weights.formats.scaled import ScaledFormat
from tgi_trtllm._embedded.weights.tensors import MissingTensor, Tensors, Unreadable

Packing = Literal["awq", "gptq", "gptq_v2"]

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where each of eight outputs lies in their word."""
_MIDDLE = 8
ACTIVATION_ORDER = "groups its inputs in activation order (desc_act, or actorder group)"


@dataclass(frozen=True)
class QweightFormat(ScaledFormat):
    """AWQ and GPTQ. Their tensors have the inputs first."""

    packing: Packing
    group_sizes: frozenset[int]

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

        def packed(suffix: str, *size: int) -> Tensor:
            return tensors.view(f"{module}.{suffix}", size, torch.int32).to(tensors.device)

        zeros = _nibbles(packed("qzeros", groups, words))
        if self.packing == "awq":
            codes = _nibbles(packed("qweight", inputs, words))[..., _AWQ_NIBBLES].flatten(1)
            values = (codes[::2, :outputs] | codes[1::2, :outputs] << 4).T
            zeros = zeros[..., _AWQ_NIBBLES]
        else:
            values = _bytes(packed("qweight", -(-inputs // 8), outputs).T)[:, : inputs // 2]
            if self.packing == "gptq":
                zeros = (zeros + 1) & 15
        scales = tensors.view(f"{module}.scales", (groups, outputs)).T
        return BlockScaled(values, scales, (1, group), zeros.flatten(1)[:, :outputs].T)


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
        outputs, inputs = shape
        group = _group_size(tensors, f"{name}_scale", -1, inputs, self.group_sizes)
        groups = -(-inputs // group)
        scales = tensors.view(f"{name}_scale", (outputs, groups))
        saved = tensors.find(f"{name}_packed")
        if saved is not None and saved.shape == (outputs, -(-inputs // 4)):
            return BlockScaled(
                (_bytes(saved)[:, :inputs] ^ 128).view(torch.int8), scales, (1, group)
            )
        values = tensors.view(f"{name}_packed", (outputs, -(-inputs // 8)), torch.int32)
        zeros = torch.full((outputs, groups), _MIDDLE, dtype=torch.uint8)
        if tensors.has(f"{name}_zero_point"):
            words = tensors.view(f"{name}_zero_point", (-(-outputs // 8), groups), torch.int32)
            zeros = _nibbles(words.T).flatten(1)[:, :outputs].T
        return BlockScaled(_bytes(values)[:, : inputs // 2], scales, (1, group), zeros)


def _group_size(tensors: Tensors, name: str, axis: int, inputs: int, sizes: frozenset[int]) -> int:
    """Layers may differ in it, and a last group may be short. So it is the declared size that gives
    as many groups as there are scales."""
    if (scales := tensors.find(name)) is None or scales.dim() != 2:
        raise MissingTensor(name)
    groups = scales.shape[axis]
    fitting = {size for size in sizes if -(-inputs // size) == groups}
    if groups > 1 and len(fitting) != 1:
        raise Unreadable(f"has {groups} groups of {inputs} inputs in {name}, not as it declares")
    return inputs if groups <= 1 else min(fitting)


def _bytes(words: Tensor) -> Tensor:
    return words.flatten().view(torch.uint8).view(len(words), -1)


def _nibbles(words: Tensor) -> Tensor:
    """uint8 [rows, words, 8], from the low bits up."""
    pairs = _bytes(words)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).view(*words.shape, 8)
