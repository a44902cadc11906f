"""A checkpoint's tensors, checked against the config and cut before they reach the device."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.weights.checkpoint import random_tensor
from tgi_trtllm._errors import UserError

ALL = slice(None)
_SPELLINGS = (
    ("model.", ""),  # Saved from the bare decoder.
    ("model.", "model.language_model."),
    ("model.", "model.language_model.language_model.language_model."),  # Some trainers' Qwen3.5.
    ("model.", "model.text_model."),
    ("model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
)
"""What a name's prefix may be instead."""
_FOR_ACTIVATIONS = re.compile(
    r"(\b|_)((input|activation|output)_\w*|(q|k|v|kv|prob)_(scale|zero_point)|[kv]_bias)$"
    r"|\.(input|output|\w+_bmm)_quantizer\._amax$"
)


class Unreadable(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This checkpoint {reason}, which the embedded engine cannot serve. Use the original "
            "checkpoint (with --quantize fp8 to halve it), or a build of it in FP8, INT8, NVFP4 or "
            "4-bit AWQ, GPTQ or compressed-tensors."
        )


class MissingTensor(UserError):
    def __init__(self, name: str) -> None:
        headless = (
            " An embedding model or a classifier has none, and cannot generate text. If this "
            'model\'s is tied, set "tie_word_embeddings": true.'
        )
        super().__init__(
            f"The checkpoint has no tensor {name}, which config.json calls for. Check that every "
            f"weight file is there and belongs to this config.{headless * ('lm_head' in name)}"
        )


class Part(NamedTuple):
    """A rank's share of one saved tensor."""

    name: str
    shape: tuple[int, ...]
    """Of the whole, as the config has it."""
    slices: tuple[slice, ...] = ()


@dataclass(frozen=True)
class Tensors:
    saved: Mapping[str, Tensor] | None
    """None makes random ones."""
    device: torch.device
    dtype: torch.dtype
    """That of the activations."""
    found: set[str] = field(default_factory=set)
    """The names, as they are saved, that `find` has returned."""

    def find(self, name: str) -> Tensor | None:
        """As it is in its file, which is mapped and not yet read."""
        if self.saved is None or (spelling := self._spelling(name)) is None:
            return None
        self.found.add(spelling)
        return self.saved[spelling]

    def has(self, name: str) -> bool:
        return self._spelling(name) is not None

    def _spelling(self, name: str) -> str | None:
        return next((one for one in spellings(name) if one in (self.saved or ())), None)

    def has_weight(self, module: str) -> bool:
        """In any format."""
        return any(self.has(f"{module}.{name}") for name in ("weight", "weight_packed", "qweight"))

    def of_module(self, module: str) -> list[str]:
        """The last part of each of its tensors' names."""
        return next(filter(None, map(self._modules.get, spellings(module + "."))), [])

    def transposed(self, module: str) -> "Tensors":
        """Only this module's tensors, with its stacks and their scales the other way round."""
        if self.saved is None:
            return self
        names = filter(None, (self._spelling(f"{module}.{one}") for one in self.of_module(module)))
        own = {name: self.saved[name] for name in names}
        return replace(self, saved={name: x.mT if x.dim() == 3 else x for name, x in own.items()})

    @cached_property
    def _modules(self) -> dict[str, list[str]]:
        modules = defaultdict(list)
        for name in self.saved or ():
            module, _, last = name.rpartition(".")
            modules[module + "."].append(last)
        return modules

    def view(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """As `find`, but it must have this shape, and `dtype` or else a floating-point type."""
        if (tensor := self.find(name)) is None:
            raise MissingTensor(name)
        has_type = tensor.dtype == dtype if dtype else tensor.is_floating_point()
        if tensor.shape != shape or not has_type:
            raise UserError(
                f"The checkpoint's {name} is {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"calls for {dtype or 'floating point'} {list(shape)}. Use the weights' own config."
            )
        return tensor

    def read(self, part: Part) -> Tensor:
        """On the device, in the floating-point type that it was saved in."""
        name, shape, slices = part
        if self.saved is None:
            share = (whole := random_tensor(name, shape, self.dtype, self.device))[slices]
            return whole if share.shape == shape else self.to_device(share)
        return self.to_device(self.view(name, shape)[slices])

    def to_device(self, tensor: Tensor) -> Tensor:
        # A view of the mapped file would change when the file does.
        return tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)


def spellings(name: str) -> list[str]:
    others = (new + name.removeprefix(old) for old, new in _SPELLINGS if name.startswith(old))
    return [name, *others]


def is_for_activations(name: str) -> bool:
    """Whether a tensor only serves to round activations or the cache."""
    return bool(_FOR_ACTIVATIONS.search(name))


def stack(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Joins them, without copying a single one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
