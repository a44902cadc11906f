"""Builds a model's vision tower, and fills it from the checkpoint."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.models.decoder import Decoder
from tgi_trtllm._embedded.models.vision.gemma import Gemma3Tower, Gemma4Tower
from tgi_trtllm._embedded.models.vision.idefics import Idefics3Tower
from tgi_trtllm._embedded.models.vision.qwen import QwenTower
from tgi_trtllm._embedded.models.vision.tower import Tower
from tgi_trtllm._embedded.weights.loader import WeightLoader
from tgi_trtllm._model.config import transformers_config

_log = logging.getLogger(__name__)

TOWERS: dict[str, Callable[[Any], Tower]] = {
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "idefics3": Idefics3Tower,
    "qwen3_5": QwenTower,
    "qwen3_5_moe": QwenTower,
    "qwen3_vl": QwenTower,
    "qwen3_vl_moe": QwenTower,
}
"""By the whole model's `model_type`."""


def load_tower(saved: dict[str, Any], decoder: Decoder, gpu: Gpu | None) -> Tower | None:
    """Takes the content of `config.json`. A model whose tower is unusable still serves text."""
    if saved.get("model_type") not in TOWERS or not saved.get("vision_config"):
        return None
    try:
        return _load(saved, decoder, gpu)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The tower's code is not ours, and may raise anything.
        _log.warning(
            "Serving text only, as the vision tower cannot be loaded: %s. --language-model-only "
            "skips the attempt",
            " ".join(str(error).split()).rstrip(".") or type(error).__name__,
        )
        return None


def _load(saved: dict[str, Any], decoder: Decoder, gpu: Gpu | None) -> Tower:
    config, weights = transformers_config(saved), decoder.context.weights
    if not 0 <= config.image_token_id < decoder.vocab_size:
        raise ValueError(f"the image token, {config.image_token_id}, is not in the vocabulary")
    with _without_weights():
        tower = TOWERS[saved["model_type"]](config)
    if weights.parallel.rank:  # It needs the tower's shape, and never runs it.
        return tower
    _fill(tower, weights)
    tower.to(weights.tensors.device).eval()
    tower.gpu = gpu
    # A GPU is quick enough to find out now whether this release of transformers runs it.
    if weights.tensors.device.type == "cuda":
        tower.encode(tower.example(typical=False)[0])
    return tower


def _fill(tower: Tower, weights: WeightLoader) -> None:
    """A quantized weight is widened, since transformers' modules multiply by it."""
    tensors, state = weights.tensors, tower.state_dict()

    def is_saved(name: str) -> bool:
        return tensors.has(name) or tensors.has_weight(name.removesuffix(".weight"))

    for key, empty in state.items():
        names = tower.saved_names(key)
        name = next(filter(is_saved, names), names[0])
        if empty.is_meta or tensors.saved is not None:
            state[key] = weights.tensor(name, *empty.shape)
    tower.requires_grad_(False).load_state_dict(state, assign=True)


@contextmanager
def _without_weights() -> Iterator[None]:
    """Parameters take no memory and no time to initialize. Buffers, some of which no checkpoint
    has, are computed as usual."""
    thread = get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if get_ident() != thread or parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
