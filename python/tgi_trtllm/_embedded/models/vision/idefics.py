"""Idefics3 and SmolVLM, which cut an image into square tiles."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.models.vision.tower import Tower, blank_pixels, build
from tgi_trtllm._embedded.step import ImageInputs

_MOST_TILES = 26
"""Five by five, and one of the whole image."""


class Idefics3Tower(Tower):
    def __init__(self, config: Any) -> None:
        from transformers.models.idefics3 import modeling_idefics3 as modeling

        super().__init__(config)
        vision = config.vision_config
        self.vision_model = build(modeling.Idefics3VisionTransformer, vision)
        self.connector = modeling.Idefics3Connector(config)
        self._tile_tokens = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
        self.largest_tokens = _MOST_TILES * self._tile_tokens

    def embed(self, inputs: ImageInputs) -> Iterator[Tensor]:
        tiles, patches = self._pixels(inputs).flatten(0, -4).to(self.dtype), None
        if (pixels := inputs.get("pixel_attention_mask")) is not None:
            size = self.config.vision_config.patch_size
            patches = functional.max_pool2d(self._upload(pixels).flatten(0, -3).float(), size) > 0
        states = self.vision_model(tiles, patch_attention_mask=patches).last_hidden_state
        yield self.connector(states)

    def example(self, *, typical: bool) -> tuple[ImageInputs, int]:
        side = self.config.vision_config.image_size
        return blank_pixels(1, 1, 3, side, side), self._tile_tokens
