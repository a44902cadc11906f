"""Random checkpoints in block FP8."""

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import max_pool2d
from transformers import AutoModelForCausalLM

from tests.embedded.checkpoints import edit_config, save_random
from tgi_trtllm._embedded.kernels.operands import FP8

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [32, 16]}
W8A8 = {"block": [32, 128], "hidden_size": 288, "intermediate_size": 400}
"""Blocks as wide as these go with rounded activations."""


def round_blocks(weight, block):
    """Its FP8 values, each block's scale, and what those stand for."""
    scales = max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = torch.kron(scales, torch.ones(block))[..., : weight.shape[-2], : weight.shape[-1]]
    values = (weight / spread).to(FP8)
    return values, scales, values.float() * spread


def save_block_fp8(folder, variant, ignored=(), also=(), block=(32, 16), **sizes):
    """Returns a reference that transformers loads from the rounded weights in float32."""
    save_random(folder, variant, **sizes)
    tensors, quantized = load_file(folder / "model.safetensors"), {}
    for name, weight in tensors.items():
        is_matrix = name.endswith(("proj.weight", "proj", "in_proj_qkv.weight", "in_proj_z.weight"))
        if (
            (is_matrix or name.endswith(also))
            and "router" not in name
            and not name.endswith(ignored)
        ):
            values, scales, tensors[name] = round_blocks(weight, block)
            quantized |= {name: values, f"{name}_scale_inv": scales}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    reference = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for parameter in reference.parameters():
        parameter.data = parameter.data.clone()
    save_file(tensors | quantized, folder / "exact")
    (folder / "exact").replace(folder / "model.safetensors")
    edit_config(folder, quantization_config=BLOCK_FP8 | {"weight_block_size": block})
    return reference
