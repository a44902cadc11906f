"""What a `config.json` alone says about whether, and how far, a model can be served."""

import copy
import logging
import re
from pathlib import Path
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from tgi_trtllm._embedded.models.transformers import Unservable
from tgi_trtllm._model.rope import for_transformers_4

_OTHER_TASKS = re.compile(r"For(\w+Classification|MaskedLM|QuestionAnswering|MultipleChoice)$")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
_NOT_CAUSAL = "it is not a causal language model", "Serve a decoder-only model that generates text."
_log = logging.getLogger(__name__)


def uses_own_code(saved: dict[str, Any], trusted: bool) -> bool:
    return trusted and "AutoModelForCausalLM" in (saved.get("auto_map") or {})


def read_config(folder: Path, saved: dict[str, Any], *, trusted: bool) -> Any:
    kind = saved.get("model_type")
    if uses_own_code(saved, trusted):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    elif isinstance(kind, str) and kind in CONFIG_MAPPING:
        config = CONFIG_MAPPING[kind].from_dict(_for_this_release(copy.deepcopy(saved)))
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise Unservable(kind, *_NOT_CAUSAL)
    elif saved.get("auto_map") and not trusted:
        raise Unservable(kind, "it is defined by its own Python code", "Pass --trust-remote-code.")
    else:
        raise Unservable(
            kind,
            f"transformers {transformers.__version__} does not know that model_type",
            "Check config.json, or upgrade transformers.",
        )
    _refuse_by_name(config)
    text = config.get_text_config()
    if getattr(text, "output_router_logits", False):
        text.output_router_logits = False
    return config


def longest_sequence(config: Any) -> int:
    text = config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions < 2:
        raise Unservable(
            config.model_type,
            "its config.json does not say how long a sequence may be",
            'Add "max_position_embeddings" to it.',
        )
    for rope in _rope_settings(text):
        # These take their scale from the longest sequence in a batch, or from a row's place in it.
        if rope.get("rope_type", rope.get("type")) in ("longrope", "su") or rope.get(
            "llama_4_scaling_beta"
        ):
            key = "original_max_position_embeddings"
            trained = min(filter(None, (rope.get(key), getattr(text, key, None), positions)))
            if trained < positions:
                _log.warning(
                    "Serving %d of the model's %d positions: beyond them, its position embeddings "
                    "depend on a sequence's length",
                    trained,
                    positions,
                )
            positions = trained
    return positions


def _rope_settings(text: Any) -> list[dict[str, Any]]:
    """One for the model, or one for each kind of layer."""
    rope = getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}
    return [part for part in rope.values() if isinstance(part, dict)] or [rope]


def _refuse_by_name(config: Any) -> None:
    kind, text = config.model_type, config.get_text_config()
    if config.is_encoder_decoder or any(map(_OTHER_TASKS.search, config.architectures or ())):
        raise Unservable(kind, *_NOT_CAUSAL)
    if kind in ("bloom", "mpt") or getattr(text, "alibi", False):
        raise Unservable(kind, "it uses ALiBi position biases")
    others = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if "chunked_attention" in others:
        raise Unservable(kind, "it uses chunked attention")
    if others:
        names = ", ".join(sorted(others))
        raise Unservable(kind, f"it has recurrent, hybrid or sparse layers ({names})")


def _for_this_release(saved: dict[str, Any]) -> dict[str, Any]:
    config = for_transformers_4(saved) if transformers.__version__.startswith("4.") else saved
    if config is None:
        raise Unservable(
            saved["model_type"],
            f"transformers {transformers.__version__} cannot read its rope_parameters",
            "Upgrade to transformers 5.",
        )
    return config
