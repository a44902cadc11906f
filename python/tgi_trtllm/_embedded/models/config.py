"""Reads the shape of a Llama-like decoder from a `config.json` of transformers 4 or 5."""

from dataclasses import dataclass
from typing import Any

from tgi_trtllm._embedded.layers.rope import ROPE_TYPES, Rope
from tgi_trtllm._errors import UserError

# What transformers assumes for a key that is absent, where the families differ.
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
}
_FAMILIES["qwen3"] = _FAMILIES["qwen2"] | {"head_dim": 128}


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    width: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]
    """One for each layer; 0 is full attention."""
    norm_eps: float
    rope: Rope
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool


def is_native(config: dict[str, Any]) -> bool:
    """Whether our own decoder computes exactly what this config describes."""
    rope = _rope_parameters(config)
    return (
        config.get("model_type") in _FAMILIES
        and config.get("hidden_act", "silu") in ("silu", "swish")
        and rope["rope_type"] in ROPE_TYPES
        and (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) == 1
        and "AutoModelForCausalLM" not in (config.get("auto_map") or {})
    )


def read_config(saved: dict[str, Any]) -> DecoderConfig:
    family = saved["model_type"]
    config = _FAMILIES[family] | saved
    width, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise UserError(
            f"config.json has {heads} attention heads, which its {kv_heads} key-value heads do not "
            "divide. Restore the file that came with the weights."
        )
    attention_bias = family in ("llama", "qwen3") and bool(config.get("attention_bias"))
    head_dim = _size(config, "head_dim", width // heads)
    try:
        rope = Rope.read(
            _rope_parameters(config), head_dim, _size(config, "max_position_embeddings")
        )
        norm_eps = float(config.get("rms_norm_eps", 1e-6))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"config.json has an incomplete RoPE or norm setting ({error!r}). Restore the file "
            "that came with the weights."
        ) from error
    return DecoderConfig(
        vocab_size=_size(config, "vocab_size"),
        width=width,
        intermediate_size=_size(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=norm_eps,
        rope=rope,
        tied=bool(config.get("tie_word_embeddings")),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family == "qwen3",
    )


def _size(config: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if not isinstance(value, int) or isinstance(value, bool) or value <= 0:
        raise UserError(
            f'config.json needs "{key}" to be a positive whole number, but it is {value!r}. '
            "Restore the file that came with the weights."
        )
    return value


def _rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 keeps them in one object; 4 has `rope_theta` beside `rope_scaling`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta")
    return {"rope_theta": theta or 10000.0, "rope_type": given.get("type", "default")} | given


def _windows(config: dict[str, Any]) -> tuple[int, ...]:
    layers, family = _size(config, "num_hidden_layers"), config["model_type"]
    slides = family == "mistral" or (family != "llama" and config.get("use_sliding_window"))
    if not slides or config["sliding_window"] is None:
        return (0,) * layers
    window = _size(config, "sliding_window")
    if family == "mistral":
        return (window,) * layers
    if kinds := config.get("layer_types"):
        return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)
    return tuple(window if layer >= config["max_window_layers"] else 0 for layer in range(layers))
