"""What every family's vision tower and projector have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tgi_trtllm._embedded.step import ImageInputs, ImageSupport

_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tower(nn.Module, ABC):
    """Its modules are named as in the checkpoint, after `model.`."""

    largest_tokens: int
    """Of the largest image that the family's processor makes. Memory is planned for it."""
    levels = 1
    """The embeddings of each token. See `BatchImages`."""
    bidirectional = False
    """Whether an image's tokens see each other in any layer of the decoder."""
    patches_per_side: int | None = None
    """As in `ImageSupport`."""

    def __init__(self, config: Any) -> None:
        """Takes transformers' config of the whole model."""
        super().__init__()
        self.config = config
        self.width: int = config.text_config.hidden_size
        self.stand_in_token: int = config.image_token_id

    @property
    def support(self) -> ImageSupport:
        token_id, example = self.config.image_token_id, self.example(typical=False)
        bidirectional_tokens = self.largest_tokens * self.bidirectional
        return ImageSupport(token_id, bidirectional_tokens, self.patches_per_side, example)

    def encode(self, inputs: ImageInputs) -> Tensor:
        """[levels, tokens, width]"""
        weight = next(self.parameters())
        tensors = {name: _upload(array, weight.device) for name, array in inputs.items()}
        # cuDNN compiles for each new size of image, and every stream would wait for it.
        with sdpa_kernel(_ATTENTION), torch.backends.cudnn.flags(enabled=False):
            result = self.embed(tensors, weight.dtype)
        return result.to(weight.dtype).view(self.levels, -1, result.shape[-1])

    def saved_names(self, name: str) -> list[str]:
        """Those that one of its tensors may have in a checkpoint."""
        return [f"model.{name}"]

    @abstractmethod
    def embed(self, inputs: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        """Takes the processor's result for one image. `dtype` is the weights'."""

    @abstractmethod
    def example(self, *, typical: bool) -> tuple[ImageInputs, int]:
        """A blank image and its count of tokens: of the usual size, or else as small as can be."""


def _upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Through pinned memory, so that the host copies it while the GPU ends the work before."""
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    staged = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    staged.numpy()[...] = array  # It may be read-only, which PyTorch's own copy warns of.
    return staged.to(device, non_blocking=True)


def build(module: Any, config: Any) -> Any:
    """One of transformers' models, with PyTorch's attention."""
    return module._from_config(config, attn_implementation="sdpa")
