"""A model's sliding attention windows, which an engine does not hold and must be told."""

from contextlib import suppress
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.config import read_config

Windows = tuple[int | None, ...]
"""Each layer's, repeated over the layers. None is full attention, and so is an empty tuple."""

_WINDOWED_BY_DEFAULT = ("mistral", "gemma2", "gemma3", "gemma3_text")
_GEMMA2_WINDOW = 4096


def checkpoint_windows(config: dict[str, Any]) -> Windows:
    text = config.get("text_config") or config
    window = text.get("sliding_window", config.get("model_type") in _WINDOWED_BY_DEFAULT)
    if not window or text.get("use_sliding_window") is False:
        return ()
    with suppress(UserError):  # transformers has the defaults, for the families that it knows.
        read = read_config(config)
        text = read.settings.get("text_config") or read.settings
        if text is read.settings and "sliding_window" not in read.used:
            return ()
    size = text.get("sliding_window")
    kinds = text.get("layer_types") or ["sliding_attention"]
    if type(size) is not int or size < 1 or "sliding_attention" not in kinds:
        return ()
    layers = tuple(size if kind == "sliding_attention" else None for kind in kinds)
    return next(
        layers[:period]
        for period in range(1, len(layers) + 1)
        if layers[period:] == layers[: len(layers) - period]
    )


def engine_windows(pretrained_config: dict[str, Any]) -> Windows | None:
    """From an engine's own configuration. None for a family whose checkpoints differ."""
    architecture = pretrained_config["architecture"]
    if architecture == "Gemma2ForCausalLM":
        return _GEMMA2_WINDOW, None
    if period := pretrained_config.get("_sliding_window_pattern"):
        local = min(period, pretrained_config.get("num_hidden_layers", 1) + 1) - 1
        return *[int(pretrained_config["sliding_window"])] * local, None
    return None if architecture.startswith(("Mistral", "Phi3", "Starcoder2")) else ()
