"""What a `config.json` alone says about whether, and how far, a model can be served."""

import re
from pathlib import Path
from typing import Any

import transformers
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
)

from tgi_trtllm._embedded.models.transformers import Unservable
from tgi_trtllm._model.config import transformers_config
from tgi_trtllm._model.context import static_length
from tgi_trtllm._model.rope import rope_parameters

_OTHER_TASKS = re.compile(r"For(\w+Classification|MaskedLM|QuestionAnswering|MultipleChoice)$")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
_NOT_CAUSAL = "it is not a causal language model", "Serve a decoder-only model that generates text."


def read_config(folder: Path, saved: dict[str, Any], *, trusted: bool, own_code: bool) -> Any:
    kind = saved.get("model_type")
    if own_code:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    elif isinstance(kind, str) and kind in CONFIG_MAPPING:
        config = transformers_config(saved)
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
    settings = text.to_dict() | {"max_position_embeddings": positions}
    length = static_length(settings) if isinstance(positions, int) and positions > 1 else None
    if length is None:
        raise Unservable(
            config.model_type,
            "its config.json does not say how long a sequence may be",
            'Add "max_position_embeddings" to it.',
        )
    # Llama 4's scaling goes by a token's place in the batch, as transformers computes it.
    if (rope := rope_parameters(settings)).get("llama_4_scaling_beta"):
        return min(length, int(rope.get("original_max_position_embeddings") or length))
    return length


def _refuse_by_name(config: Any) -> None:
    kind, text = config.model_type, config.get_text_config()
    if config.is_encoder_decoder or any(map(_OTHER_TASKS.search, config.architectures or ())):
        raise Unservable(kind, *_NOT_CAUSAL)
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        raise Unservable(kind, "it is an encoder, such as an embedding model", _NOT_CAUSAL[1])
    if kind in ("bloom", "mpt") or getattr(text, "alibi", False):
        raise Unservable(kind, "it uses ALiBi position biases")
    others = set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS
    if "chunked_attention" in others:
        raise Unservable(kind, "it uses chunked attention")
    if others:
        names = ", ".join(sorted(others))
        raise Unservable(kind, f"it has recurrent, hybrid or sparse layers ({names})")
