"""FP4 (E2M1) weights. MXFP4 has a power of two for every 32 inputs. NVFP4 has an FP8 scale for
every 16, and one more for the tensor."""

from dataclasses import dataclass

import torch

from tgi_trtllm._embedded.kernels.operands import FP8, BlockScaled
from tgi_trtllm._embedded.weights.formats.scaled import ScaledFormat, for_each_row, scale_name
from tgi_trtllm._embedded.weights.tensors import Tensors, Unreadable

MXFP4_BLOCK, NVFP4_BLOCK = 32, 16


@dataclass(frozen=True)
class Fp4Format(ScaledFormat):
    """As Model Optimizer and compressed-tensors save them."""

    suffixes = (
        "weight",
        "weight_packed",
        "weight_scale",
        "weight_scale_2",
        "weight_global_scale",
        "weight_shape",
    )

    def stores(self, tensors: Tensors, name: str) -> bool:
        saved = tensors.find(_values_name(tensors, name))
        is_bytes = saved is not None and saved.dtype == torch.uint8
        return is_bytes and tensors.has(scale_name(tensors, name))

    def read(self, tensors: Tensors, name: str, shape: tuple[int, ...]) -> BlockScaled:
        *rows, columns = shape
        values = tensors.view(_values_name(tensors, name), (*rows, columns // 2), torch.uint8)
        scale = scale_name(tensors, name)
        factor, divisor = tensors.find(f"{scale}_2"), tensors.find(f"{name}_global_scale")
        if (second := factor if divisor is None else 1 / divisor.float()) is None:
            scales = tensors.view(scale, (*rows, -(-columns // MXFP4_BLOCK)), torch.uint8)
            return BlockScaled(values, scales, (1, MXFP4_BLOCK))
        if (row_scales := for_each_row(second, shape)) is None:
            raise Unreadable(f"has {second.numel()} global scales for {name}")
        scales = tensors.view(scale, (*rows, -(-columns // NVFP4_BLOCK)), FP8)
        return BlockScaled(values, scales, (1, NVFP4_BLOCK), row_scales=row_scales)


def _values_name(tensors: Tensors, name: str) -> str:
    return f"{name}_packed" if tensors.has(f"{name}_packed") else name


def read_gpt_oss(tensors: Tensors, name: str, shape: tuple[int, int, int]) -> BlockScaled:
    """A layer's experts in MXFP4. `shape` is experts, outputs and inputs."""
    blocks = *shape[:2], shape[2] // MXFP4_BLOCK
    values = tensors.view(f"{name}_blocks", (*blocks, MXFP4_BLOCK // 2), torch.uint8)
    scales = tensors.view(f"{name}_scales", blocks, torch.uint8)
    return BlockScaled(values.flatten(2), scales, (1, MXFP4_BLOCK))
