"""Qwen3-VL and Qwen3.5, dense or with experts, which take an image at its own resolution."""

from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tgi_trtllm._embedded.models.vision.tower import Tower, build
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
        self.visual = build(getattr(modeling, _MODELS[kind]), vision)
        self.levels = 1 + len(getattr(self.visual, "deepstack_merger_list", ()))
        self.patches_per_side = vision.spatial_merge_size
        convolution = self.visual.patch_embed.proj
        convolution.forward = partial(_project_patches, convolution)
        for block in self.visual.blocks:
            block.register_forward_pre_hook(_with_lengths_on_host, with_kwargs=True)

    def embed(self, inputs: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        grid = inputs["image_grid_thw"].view(1, 3)
        output = self.visual(inputs["pixel_values"].to(dtype), grid_thw=grid)
        if isinstance(output, tuple):  # As in transformers 4.
            return torch.stack([output[0], *output[1]])
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())])

    def example(self, *, typical: bool) -> tuple[ImageInputs, int]:
        vision, tokens = self.config.vision_config, 32 if typical else 2
        side = tokens * vision.spatial_merge_size
        values = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        pixels = np.zeros((side**2, values), np.float32)
        return {"pixel_values": pixels, "image_grid_thw": np.array([[1, side, side]])}, tokens**2


def _project_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """Each input is as large as the kernel, so this is one matmul. Without cuDNN, PyTorch would
    convolve the patches one by one."""
    return functional.linear(patches.flatten(1), convolution.weight.flatten(1), convolution.bias)


def _with_lengths_on_host(
    _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Otherwise each block waits for the GPU, only to learn that its patches are one image."""
    return args, kwargs | {"cu_seqlens": torch.tensor([0, len(args[0])], dtype=torch.int32)}
