"""Which models run on the native layers. The rest run through transformers."""

from collections.abc import Callable
from typing import Any

from tgi_trtllm._embedded.models.config_reader import ConfigReader, NotNative
from tgi_trtllm._embedded.models.decoder import DecoderSpec
from tgi_trtllm._embedded.models.families import (
    deepseek,
    gemma,
    gpt_oss,
    granite,
    llama,
    mistral,
    qwen,
    smollm,
)
from tgi_trtllm._model.config import decoder_config, read_config

FAMILIES: dict[str, Callable[[ConfigReader], DecoderSpec]] = {
    "deepseek_v3": deepseek.deepseek_v3,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "glm4_moe_lite": deepseek.glm4_moe_lite,
    "gpt_oss": gpt_oss.gpt_oss,
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "llama": llama.llama,
    "ministral": mistral.ministral,
    "ministral3": mistral.ministral3,
    "mistral": mistral.mistral,
    "mixtral": mistral.mixtral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_5_moe_text": qwen.qwen3_5_moe,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_vl_moe_text": qwen.qwen3_vl_moe,
    "qwen3_vl_text": qwen.qwen3_vl,
    "smollm3": smollm.smollm3,
}
"""By `model_type`."""

INERT_SETTINGS = {
    "attention_dropout",
    "initializer_range",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "pad_token_id",
    "router_aux_loss_coef",
    "router_jitter_noise",
    "use_cache",
}
"""transformers' models read these, but not for their logits at inference."""


def native_spec(saved: dict[str, Any]) -> DecoderSpec:
    """Takes the content of `config.json`. Raises `NotNative` unless the family's builder has read
    every setting that transformers' own model reads and that the checkpoint changes."""
    _builder(decoder_config(saved).get("model_type"))
    config = read_config(saved)
    reader = ConfigReader(config)
    spec = _builder(config.model_type)(reader)
    if unread := set(config.changed) - reader.read - INERT_SETTINGS:
        raise NotNative(f"config.json sets {', '.join(sorted(unread))}")
    return spec


def is_native(saved: dict[str, Any]) -> bool:
    try:
        native_spec(saved)
    except NotNative:
        return False
    return True


def _builder(model_type: object) -> Callable[[ConfigReader], DecoderSpec]:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise NotNative("its family has no native definition")
    return FAMILIES[model_type]
