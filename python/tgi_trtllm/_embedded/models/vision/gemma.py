"""Gemma 3, which scales an image to a square, and Gemma 4, which keeps its proportions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tgi_trtllm._embedded.models.vision.tower import Tower, blank_pixels, build
from tgi_trtllm._embedded.step import ImageInputs


class Gemma3Tower(Tower):
    bidirectional = True

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector
        from transformers.models.siglip.modeling_siglip import SiglipVisionModel

        super().__init__(config)
        config.vision_config.vision_use_head = False
        self.vision_tower = build(SiglipVisionModel, config.vision_config)
        self.multi_modal_projector = Gemma3MultiModalProjector(config)
        self.largest_tokens = config.mm_tokens_per_image

    def embed(self, inputs: ImageInputs) -> Iterator[Tensor]:
        # With pan and scan, an image has several crops.
        crops = self._pixels(inputs).to(self.dtype).split(1)
        states = (self.vision_tower(pixel_values=crop).last_hidden_state for crop in crops)
        yield torch.cat([self.multi_modal_projector(one) for one in states])

    def example(self, *, typical: bool) -> tuple[ImageInputs, int]:
        side = self.config.vision_config.image_size
        return blank_pixels(1, 3, side, side), self.largest_tokens

    def saved_names(self, name: str) -> list[str]:
        """transformers 5 has dropped a level of SigLIP's modules."""
        flat = f"model.{name.replace('.vision_model.', '.')}"
        return [flat.replace(".vision_tower.", ".vision_tower.vision_model."), flat]


class Gemma4Tower(Tower):
    largest_tokens = 1120

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4 import modeling_gemma4 as modeling

        super().__init__(config)
        vision, text = config.vision_config, config.text_config
        self.vision_tower = build(modeling.Gemma4VisionModel, vision)
        self.embed_vision = modeling.Gemma4MultimodalEmbedder(vision, text)
        self.bidirectional = text.use_bidirectional_attention == "vision"
        self.stand_in_token = text.pad_token_id or 0

    def embed(self, inputs: ImageInputs) -> Iterator[Tensor]:
        # Without its padding, attention needs no mask.
        positions = self._upload(inputs["image_position_ids"])
        real = (positions != -1).any(dim=-1)
        output = self.vision_tower(self._pixels(inputs)[real][None], positions[real][None])
        yield self.embed_vision(output.last_hidden_state)

    def example(self, *, typical: bool) -> tuple[ImageInputs, int]:
        vision, tokens = self.config.vision_config, 16 if typical else 2
        side = tokens * vision.pooling_kernel_size
        rows, columns = np.divmod(np.arange(side**2), side)
        pixels = blank_pixels(1, side**2, 3 * vision.patch_size**2)
        positions = np.stack([columns, rows], axis=1)[None]
        return pixels | {"image_position_ids": positions}, tokens**2
