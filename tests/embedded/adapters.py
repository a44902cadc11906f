"""Adapters in PEFT's format, written without it, and the model that each amounts to."""

import copy
import json

import torch
from safetensors.torch import save_file


def save_adapter(folder, shapes, rank=4, seed=0, std=0.08, **config):
    """`shapes` gives each module's outputs and inputs. Returns what is added to each weight."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    factors = {}
    for name, (outputs, inputs) in shapes.items():
        a = std * torch.randn(rank, inputs, generator=generator)
        b = std * torch.randn(outputs, rank, generator=generator)
        key = "lora_embedding_{}" if name.endswith("embed_tokens") else "lora_{}.weight"
        tensors[f"base_model.model.{name}.{key.format('A')}"] = a
        tensors[f"base_model.model.{name}.{key.format('B')}"] = b
        factors[name] = 2 * b, a
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    modules = sorted({name.rpartition(".")[2] for name in shapes})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))
    return factors


def linear_shapes(model):
    return {
        name: tuple(module.weight.shape)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name != "lm_head"
    }


def merged(model, factors):
    model = copy.deepcopy(model).requires_grad_(False)
    for name, (b, a) in factors.items():
        weight = model.get_submodule(name).weight
        weight += (b @ a).to(weight)
    return model
