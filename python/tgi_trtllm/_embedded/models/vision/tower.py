"""What every family's vision tower and projector have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.step import ImageInputs, ImageSupport

_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Tower(nn.Module, ABC):
    """Its modules are named as in the checkpoint, after `model.`."""

    largest_tokens: int
    """Of the largest image that the processor makes. Memory is planned for it."""
    levels = 1
    """The embeddings of each token. See `BatchImages`."""
    bidirectional = False
    """Whether an image's tokens see each other in any layer of the decoder."""
    patches_per_side: int | None = None
    """As in `ImageSupport`."""
    pauses = 0
    """As in `ImageSupport`."""
    gpu: Gpu | None = None

    def __init__(self, config: Any) -> None:
        """Takes transformers' config of the whole model."""
        super().__init__()
        self.config = config
        self.width: int = config.text_config.hidden_size
        self.stand_in_token: int = config.image_token_id

    @property
    def support(self) -> ImageSupport:
        token_id, example = self.config.image_token_id, self.example(typical=False)
        bidirectional = self.largest_tokens * self.bidirectional
        return ImageSupport(token_id, bidirectional, self.patches_per_side, example, self.pauses)

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def encode(self, inputs: ImageInputs) -> Tensor:
        """[levels, tokens, width]"""
        return TowerRun(self, inputs).finish()

    def follow_processor(self, settings: Mapping[str, Any]) -> None:
        """Takes `largest_tokens` from the image processor's settings, if they bound it."""

    def saved_names(self, name: str) -> list[str]:
        """Those that one of its tensors may have in a checkpoint."""
        return [f"model.{name}"]

    @abstractmethod
    def embed(self, inputs: ImageInputs) -> Iterator[Any]:
        """Takes the processor's result for one image. Yields at each of its `pauses`, and then
        yields the embeddings."""

    @abstractmethod
    def example(self, *, typical: bool) -> tuple[ImageInputs, int]:
        """A blank image and its count of tokens: of the usual size, or else as small as can be."""

    def _pixels(self, inputs: ImageInputs) -> Tensor:
        """Normalized, in float32."""
        pixels = self._upload(inputs["pixel_values"]).float()
        if "normalization" in inputs:
            scale, shift = self._upload(inputs["normalization"])
            pixels.mul_(scale).add_(shift)
        return pixels

    def _upload(self, array: NDArray[Any]) -> Tensor:
        """Through pinned memory, so that the host copies it while the GPU ends the work before."""
        device = next(self.parameters()).device
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        staged = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
        staged.numpy()[...] = array  # It may be read-only, which PyTorch's own copy warns of.
        return staged.to(device, non_blocking=True)


class TowerRun:
    """One image's way through a tower, which other work may interrupt."""

    def __init__(self, tower: Tower, inputs: ImageInputs) -> None:
        self._tower, self._stages, self._pause = tower, tower.embed(inputs), 0

    def advance(self, pause: int) -> None:
        """To that one of the tower's pauses, counted from 1."""
        with _without_cudnn():
            while self._pause < pause:
                next(self._stages)
                self._pause += 1

    def finish(self) -> Tensor:
        """As `Tower.encode`."""
        with _without_cudnn():
            result: Tensor = list(self._stages)[-1]
        return result.to(self._tower.dtype).view(self._tower.levels, -1, result.shape[-1])


@contextmanager
def _without_cudnn() -> Iterator[None]:
    """It compiles for each new size of image, and every stream would wait for it."""
    with sdpa_kernel(_ATTENTION), torch.backends.cudnn.flags(enabled=False):
        yield


def blank_pixels(*shape: int) -> dict[str, NDArray[Any]]:
    return {"pixel_values": np.zeros(shape, np.uint8), "normalization": np.ones((2, 1), np.float32)}


def build(module: Any, config: Any) -> Any:
    """One of transformers' models, with PyTorch's attention."""
    return module._from_config(config, attn_implementation="sdpa")
