"""A model's context length, for every backend and the engine builder.

Each function takes the content of `config.json`, and returns None if nothing says.
"""

import contextlib
import math
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.config import incomplete_rope, read_config, require_size
from tgi_trtllm._model.rope import rope_parameters

_NAMES = ("max_position_embeddings", "n_positions", "seq_length", "max_seq_len")
_ORIGINAL = "original_max_position_embeddings"


def stated_length(config: dict[str, Any]) -> int | None:
    """Before any RoPE scaling is applied. transformers has the default."""
    if (length := _find_length(config)) is None and config.get("model_type"):
        with contextlib.suppress(UserError):  # It does not know every model that a backend does.
            length = _find_length(read_config(config).settings)
    return length


def context_length(config: dict[str, Any]) -> int | None:
    # A linear factor usually extends the stated length, but Gemma 3's already includes it.
    is_extended = str(config.get("model_type")).startswith("gemma3")
    return stated_length(config) if is_extended else scaled_length(config)


def scaled_length(config: dict[str, Any]) -> int | None:
    """What the RoPE settings alone imply."""
    if (length := stated_length(config)) is None:
        return None
    rope = rope_parameters(_language_model(config))
    try:
        factor = float(rope.get("factor") or 1)
        if rope["rope_type"] == "yarn":
            # Some configs state the extended length, and some only add the factor.
            return max(length, int((rope.get(_ORIGINAL) or length) * factor))
    except (TypeError, ValueError) as error:
        raise incomplete_rope(error) from error
    return math.ceil(length * factor) if rope["rope_type"] in ("linear", "dynamic") else length


def static_length(config: dict[str, Any]) -> int | None:
    """How much of the context has position embeddings that do not depend on a sequence's length."""
    if (length := context_length(config)) is None:
        return None
    text = _language_model(config)
    rope = rope_parameters(text)
    for one in [part for part in rope.values() if isinstance(part, dict)] or [rope]:
        kind = one.get("rope_type")
        if kind == "dynamic":
            length = min(length, stated_length(config) or length)
        elif kind in ("longrope", "su"):
            length = min(filter(None, (length, one.get(_ORIGINAL), text.get(_ORIGINAL))))
    return length


def _language_model(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config") or {}
    return config | {key: value for key, value in text.items() if value is not None}


def _find_length(config: dict[str, Any]) -> int | None:
    text = _language_model(config)
    name = next((name for name in _NAMES if text.get(name)), None)
    return None if name is None else require_size(name, text[name])
