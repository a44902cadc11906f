"""Small random checkpoints that take images, prompts for them, and transformers' answers."""

import copy
from dataclasses import replace
from hashlib import blake2b
from itertools import count

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.embedded.checkpoints import SHAPE, VARIANTS
from tests.embedded.driving import random_prompt
from tgi_trtllm._contract import Image, Request

IMAGE, BEGIN, END, PAD = 205, 206, 207, 208
_PATCH = 4
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": _PATCH}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = {
    "vision_config": _TOWER
    | {"depth": 3, "num_heads": 2, "num_position_embeddings": 25, "out_hidden_size": 96}
    | {"deepstack_visual_indexes": [0, 2]},
    "image_token_id": IMAGE,
    "vision_start_token_id": BEGIN,
    "vision_end_token_id": END,
    "video_token_id": 209,
}
_GEMMA_4 = {
    "image_token_id": IMAGE,
    "vision_config": _SIGLIP
    | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 64}
    | {"pooling_kernel_size": 2},
}


def _mrope(*sections):
    scaling = {"rope_type": "default", "mrope_section": list(sections), "mrope_interleaved": True}
    return {"rope_scaling": scaling, "rope_theta": 100.0}


def _text(variant, **changes):
    family, settings = VARIANTS[variant]
    return settings | changes | {"model_type": family}


def _gemma_4(**vision):
    return _GEMMA_4 | {"vision_config": _GEMMA_4["vision_config"] | vision}


MODELS = {
    "idefics3": (
        "idefics3",
        _text("llama"),
        {"vision_config": _SIGLIP | {"image_size": 24}, "image_token_id": IMAGE},
    ),
    "gemma3": (
        "gemma3",
        _text("gemma3", sliding_window=40),
        {"vision_config": _SIGLIP | {"image_size": 48, "vision_use_head": False}}
        | {"mm_tokens_per_image": 36, "image_token_index": IMAGE},
    ),
    "qwen3-vl": (
        "qwen3_vl",
        _text("qwen3", **_mrope(6, 3, 3)) | {"model_type": "qwen3_vl_text"},
        _QWEN,
    ),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        {"model_type": "qwen3_vl_moe_text", "head_dim": 16, "mlp_only_layers": [1]}
        | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
        | _mrope(3, 3, 2),
        _QWEN,
    ),
}
"""The whole model's type, its decoder's settings, and its own."""
if "qwen3.5" in VARIANTS:
    MODELS |= {
        "qwen3.5": ("qwen3_5", _text("qwen3.5", **_mrope(2, 1, 1)), _QWEN),
        "qwen3.5-moe": ("qwen3_5_moe", _text("qwen3.5-moe", **_mrope(2, 1, 1)), _QWEN),
        # Its window is smaller than some images.
        "gemma4-moe": (
            "gemma4",
            _text("gemma4-moe", use_bidirectional_attention="vision"),
            _gemma_4(standardize=True),
        ),
        "gemma4-e": ("gemma4", _text("gemma4-e"), _gemma_4(use_clipped_linears=True)),
    }


def save_vision_model(folder, name, **text_settings):
    """Returns the transformers model, as a reference."""
    kind, text, own = copy.deepcopy(MODELS[name])
    text = SHAPE | text | {"pad_token_id": PAD} | text_settings
    config = AutoConfig.for_model(kind, text_config=text, **own)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if key.endswith(("_min", "_max")):
            tensor.fill_(-1.5 if key.endswith("_min") else 1.5)
        elif key.endswith("A_log"):
            tensor.uniform_(-5, 0)
        elif tensor.dim() == 1 or key.endswith("bias"):
            tensor.add_(0.2 * torch.randn_like(tensor))
        elif "embed_tokens_per_layer" in key:  # The row of padding starts at zero.
            tensor[PAD].normal_(std=0.15)
        elif "embed_tokens" not in key:
            tensor.normal_(std=text["initializer_range"])
    # transformers would look for the image of a placeholder that the model generated.
    model.lm_head.weight[[IMAGE, BEGIN, 209]] = 0
    model.save_pretrained(folder)
    return model


def picture(model, seed, size=(5, 7)):
    """What a processor makes of one image: its tokens, and the tower's inputs. `size` is in tokens,
    for the families that keep it."""
    kind, (height, width) = model.config.model_type, size
    rng = np.random.default_rng(seed)

    def pixels(*shape):
        return rng.normal(size=shape).astype(np.float32)

    if kind == "idefics3":
        tokens = [*([IMAGE] * 9 + [END]) * height][:-1]
        mask = np.ones((1, height, 24, 24), np.int64)
        return tokens, {"pixel_values": pixels(1, height, 3, 24, 24), "pixel_attention_mask": mask}
    if kind == "gemma3":
        crops = 1 + (height > width)
        tokens = [*([IMAGE] * 36 + [END, BEGIN]) * crops][:-2]
        return tokens, {"pixel_values": pixels(crops, 3, 48, 48)}
    tokens, patches = [IMAGE] * (height * width), 4 * height * width
    if kind == "gemma4":
        positions = np.full((1, 4 * 160, 2), -1)
        positions[0, :patches] = np.stack(np.divmod(np.arange(patches), 2 * width)[::-1], axis=1)
        values = pixels(1, 4 * 160, 3 * _PATCH**2)
        return tokens, {"pixel_values": values, "image_position_ids": positions}
    grid = np.array([[1, 2 * height, 2 * width]])
    return tokens, {"pixel_values": pixels(patches, 6 * _PATCH**2), "image_grid_thw": grid}


_ids = count(1)


def request_of(*parts, new_tokens=6, **fields):
    """Each part is a `picture`, token ids, or a count of random ones."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, tuple):
            tokens, inputs = part
            digest, start = blake2b(inputs["pixel_values"].tobytes()).digest(), len(prompt) + 1
            images.append(Image(digest, start, start + len(tokens), inputs))
            prompt += [BEGIN, *tokens, END]
        else:
            prompt += random_prompt(part, seed=part) if isinstance(part, int) else part
    return Request(next(_ids), prompt, new_tokens, images=images, **fields)


def again(request, **changes):
    return replace(request, id=next(_ids), **changes)


def image_crowd(model):
    """Text alone and with images, of which some are shared, at the same place or at another."""
    common = picture(model, 0)
    return [
        request_of(
            *[(7, common), (), (3 + index, common)][index % 3],
            *([picture(model, index, (2 + index % 5, 3 + index % 4))] * (index % 2)),
            5 + 3 * index,
            new_tokens=45 - 3 * index,
        )
        for index in range(9)
    ]


class WithImages:
    """transformers' model with a request's images bound, for the checks in `driving`."""

    def __init__(self, model, request):
        self._model, self._request, self.device = model, request, model.device

    def __call__(self, ids):
        return self._model(ids, **self.inputs(ids))

    def inputs(self, ids):
        kind, images = self._model.config.model_type, self._request.images
        self._model.model.rope_deltas = None  # Qwen keeps the last prompt's.
        # Without a mask, transformers 4 takes M-RoPE's positions for those of packed sequences.
        inputs = {"use_cache": False, "attention_mask": torch.ones_like(ids)}
        if not images:
            return inputs
        for name in images[0].inputs:
            arrays = [image.inputs[name] for image in images]
            joined = torch.tensor(np.concatenate(arrays, axis=int(kind == "idefics3")))
            dtype = self._model.dtype if joined.is_floating_point() else None
            inputs[name] = joined.to(self.device, dtype)
        if kind == "gemma3":
            inputs["token_type_ids"] = (ids == IMAGE).long()
        elif kind != "idefics3" and "qwen3.5" in VARIANTS:
            inputs["mm_token_type_ids"] = (ids == IMAGE).long()
        return inputs

    def rope_positions(self, length):
        """Qwen's, [3, 1, length], for the prompt and text after it."""
        if not self._request.images:
            return torch.arange(length).expand(3, 1, -1)
        ids = torch.tensor([[*self._request.prompt, *[0] * length]])
        inputs = self.inputs(ids)
        arguments = {name: inputs[name] for name in ("mm_token_type_ids", "image_grid_thw")}
        return self._model.model.get_rope_index(ids, **arguments)[0][..., :length]
