"""Qwen3-VL and Qwen3.5, dense or with experts, which take an image at its own resolution.

A large image takes seconds, so transformers' blocks are called one by one, with a pause after each.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from importlib import import_module
from math import isqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.rope import rotate
from tgi_trtllm._embedded.models.vision.tower import Tower, blank_pixels, build
from tgi_trtllm._embedded.step import ImageInputs

_MODELS = {
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
}


class QwenTower(Tower):
    largest_tokens = 16_384

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        kind, vision = config.model_type, config.vision_config
        modeling = import_module(f"transformers.models.{kind}.modeling_{kind}")
        self.visual = visual = build(getattr(modeling, _MODELS[kind]), vision)
        mergers = getattr(visual, "deepstack_merger_list", ())
        self._mergers = dict(
            zip(getattr(visual, "deepstack_visual_indexes", ()), mergers, strict=True)
        )
        self.levels, self.pauses = 1 + len(mergers), len(visual.blocks)
        self.patches_per_side = self._merged = vision.spatial_merge_size
        # The module that has it goes by several names.
        self._frequencies = next(key for key, _ in self.named_buffers() if ".inv_freq" in key)
        for block in visual.blocks:
            block.attn.forward = partial(self._attend, block.attn)

    def follow_processor(self, settings: Mapping[str, Any]) -> None:
        size = settings.get("size")
        longest_edge = size.get("longest_edge") if isinstance(size, dict) else None
        if isinstance(pixels := settings.get("max_pixels") or longest_edge, int):
            side = self._merged * self.config.vision_config.patch_size
            self.largest_tokens = max(pixels // side**2, 1)

    def embed(self, inputs: ImageInputs) -> Iterator[Tensor | None]:
        _, height, width = np.ravel(inputs["image_grid_thw"]).tolist()
        hidden = self._project_patches(self._pixels(inputs).to(self.dtype))
        hidden += self._learned_positions(height, width)
        rotation, deeper = self._rotation(height, width), []
        for index, block in enumerate(self.visual.blocks):
            hidden = block(hidden, cu_seqlens=None, position_embeddings=rotation)
            if index in self._mergers:
                deeper.append(self._mergers[index](hidden))
            yield None
        yield torch.stack([self.visual.merger(hidden), *deeper])

    def example(self, *, typical: bool) -> tuple[ImageInputs, int]:
        vision, tokens = self.config.vision_config, 32 if typical else 2
        side = tokens * self._merged
        values = vision.in_channels * vision.patch_size**2
        grid = {"image_grid_thw": np.array([[1, side, side]])}
        return blank_pixels(side**2, values) | grid, tokens**2

    def _project_patches(self, pixels: Tensor) -> Tensor:
        """Each is as large as the convolution's kernel, so this is one matmul. A single frame
        stands for all."""
        convolution = self.visual.patch_embed.proj
        _, channels, frames, rows, columns = convolution.weight.shape
        patches = pixels.view(len(pixels), channels, -1, rows, columns).expand(
            -1, -1, frames, -1, -1
        )
        return functional.linear(
            patches.flatten(1), convolution.weight.flatten(1), convolution.bias
        )

    def _learned_positions(self, height: int, width: int) -> Tensor:
        """The table is a square, which is stretched over the image."""
        table = self.visual.pos_embed.weight.float()
        square = table.view(1, side := isqrt(len(table)), side, -1).permute(0, 3, 1, 2)
        grid = functional.interpolate(square, (height, width), mode="bilinear", align_corners=True)
        return self._in_patch_order(grid[0].permute(1, 2, 0).to(self.dtype))

    def _rotation(self, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Half of a head's pairs turn with the row, and half with the column."""
        frequencies = self.get_buffer(self._frequencies).float()
        rows, columns = (torch.arange(size, device=frequencies.device) for size in (height, width))
        places = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1)
        angles = (self._in_patch_order(places)[..., None] * frequencies).flatten(1).repeat(1, 2)
        return angles.cos(), angles.sin()

    def _in_patch_order(self, grid: Tensor) -> Tensor:
        """From [rows, columns, values] to [patches, values], where a token's patches adjoin."""
        squares: Tensor = grid.unflatten(1, (-1, self._merged)).unflatten(0, (-1, self._merged))
        return squares.transpose(1, 2).flatten(0, 3)

    def _attend(
        self, layer: Any, hidden: Tensor, position_embeddings: tuple[Tensor, Tensor], **_: Any
    ) -> Tensor:
        """transformers' own rotates in a dozen passes of float32, and then waits for the GPU."""
        queries, keys, values = layer.qkv(hidden).unflatten(1, (3, layer.num_heads, -1)).unbind(1)
        queries, keys = rotate(self.gpu, queries, keys, *position_embeddings)
        queries, keys, values = (one.transpose(0, 1)[None] for one in (queries, keys, values))
        output = functional.scaled_dot_product_attention(queries, keys, values)
        return layer.proj(output[0].transpose(0, 1).flatten(1))  # type: ignore[no-any-return]
