"""A checkpoint's tensors, checked against the config and cut before they reach the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.weights.checkpoint import random_tensor
from tgi_trtllm._errors import UserError

ALL = slice(None)
_SPELLINGS = (
    ("model.", ""),  # Saved from the bare decoder.
    ("model.", "model.language_model."),
    ("model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
)
"""What a name's prefix may be instead."""


class Unreadable(UserError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This checkpoint {reason}, and the embedded engine reads only unquantized and plain "
            "FP8 weights, and gpt-oss's MXFP4. Serve the original checkpoint (with --quantize fp8 "
            "to halve it), or use a TensorRT-LLM backend."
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

    def find(self, name: str) -> Tensor | None:
        """As it is in its file, which is mapped and not yet read."""
        if self.saved is None:
            return None
        others = (new + name.removeprefix(old) for old, new in _SPELLINGS if name.startswith(old))
        return next((self.saved[one] for one in (name, *others) if one in self.saved), None)

    def has(self, name: str) -> bool:
        return self.find(name) is not None

    def read(self, part: Part, dtype: torch.dtype | None = None) -> Tensor:
        """On the device, as it was saved: in `dtype`, or else in any floating-point type."""
        name, shape, slices = part
        if self.saved is None:
            return random_tensor(name, shape, dtype or self.dtype, self.device)[slices].contiguous()
        if (tensor := self.find(name)) is None:
            raise MissingTensor(name)
        has_type = tensor.dtype == dtype if dtype else tensor.is_floating_point()
        if tensor.shape != shape or not has_type:
            raise UserError(
                f"The checkpoint's {name} is {tensor.dtype} {list(tensor.shape)}, but config.json "
                f"calls for {dtype or 'floating point'} {list(shape)}. Use the weights' own config."
            )
        # A view of the mapped file would change when the file does.
        return tensor[slices].to(self.device, copy=True, memory_format=torch.contiguous_format)


def stack(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Joins them, without copying a single one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
