"""Gemma 3 and Gemma 4."""

from dataclasses import replace
from typing import Any

from tgi_trtllm._embedded.layers.attention import AttentionSpec
from tgi_trtllm._embedded.layers.layer_inputs import LayerEmbeddingSpec, LayerInputSpec
from tgi_trtllm._embedded.layers.sandwich import SandwichSpec
from tgi_trtllm._embedded.models.config_reader import ConfigReader, NotNative
from tgi_trtllm._embedded.models.decoder import DecoderSpec
from tgi_trtllm._embedded.weights.experts import ExpertNames

_EXPERT_NAMES = ExpertNames("router.proj", "experts"), ExpertNames("router.proj", "moe.experts")


def gemma3(config: ConfigReader) -> DecoderSpec:
    config.require("use_bidirectional_attention", False, None)
    config.require("attn_logit_softcapping", None)
    scale, mlp = config.factor("query_pre_attn_scalar") ** -0.5, config.mlp(glu="geglu")
    mixers = [_attention(config, one, scale=scale, bidirectional=True) for one in config.windows()]
    return _gemma(config, [SandwichSpec(mixer, mlp) for mixer in mixers], zero_centred_norms=True)


def gemma4(config: ConfigReader) -> DecoderSpec:
    config.require("use_bidirectional_attention", None, "vision")
    windows, mlp, moe = config.windows(), config.mlp(glu="geglu"), None
    expert_sizes = "num_experts", "top_k_experts", "moe_intermediate_size"
    config.read.update(expert_sizes)
    if config.flag("enable_moe_block"):
        moe = config.moe(*expert_sizes, glu="geglu", names=_EXPERT_NAMES)
    wide = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    shared_mlp = wide if config.flag("use_double_wide_mlp") else mlp
    unshared = config.layers - config.get("num_kv_shared_layers")
    last_of_kind = {window: layer for layer, window in enumerate(windows[: max(unshared, 0)])}
    if last_of_kind.keys() != set(windows):
        raise NotNative("some of its layers have no earlier cache to share")
    input_size = config.get("hidden_size_per_layer_input")
    embedding = LayerEmbeddingSpec(
        config.size("vocab_size_per_layer_input"), config.layers, input_size
    )
    if input_size and embedding.vocab_size < config.size("vocab_size"):
        raise NotNative("some of its tokens have no per-layer embedding")

    blocks = []
    for layer, window in enumerate(windows):
        attention = _attention(
            config,
            window,
            scale=1.0,
            value_norm=True,
            bidirectional=config.flag("use_bidirectional_attention") and window is not None,
            keys_as_values=config.flag("attention_k_eq_v") and window is None,
            shares_cache=None if layer < unshared else last_of_kind[window],
            **_head_sizes(config, layer, window),
        )
        layer_input = LayerInputSpec(layer, input_size) if input_size else None
        own_mlp = mlp if layer < unshared else shared_mlp
        blocks.append(SandwichSpec(attention, own_mlp, moe, layer_input, scaled=True))
    return _gemma(config, blocks, layer_embedding=embedding if input_size else None)


def _head_sizes(config: ConfigReader, layer: int, window: int | None) -> dict[str, int]:
    """Those in which a layer differs from the config. Full attention has fewer and larger heads."""
    if (by_layer := config.get("per_layer_config")) is None:  # As in early transformers 5.
        kv_heads = config.flag("attention_k_eq_v") and config.get("num_global_key_value_heads")
        sizes = {"head_dim": config.get("global_head_dim"), "kv_heads": kv_heads}
        return {field: size for field, size in sizes.items() if size and window is None}
    own = {int(index): sizes for index, sizes in by_layer.items()}.get(layer, {})
    fields = {"head_dim": "head_dim", "num_key_value_heads": "kv_heads"}
    if others := own.keys() - fields.keys():
        raise NotNative(f"per_layer_config sets {min(others)}")
    return {fields[key]: size for key, size in own.items()}


def _attention(config: ConfigReader, window: int | None, **features: Any) -> AttentionSpec:
    parameters = config.rope_setting("sliding_attention" if window else "full_attention")
    # transformers 4 has the full layers' at the top, and only a base for the others.
    if (local_base := config.get("rope_local_base_freq")) and window and parameters is None:
        parameters = {"rope_type": "default", "rope_theta": local_base}
    is_partial = parameters and "partial_rotary_factor" in parameters
    if is_partial and parameters["rope_type"] != "proportional":
        raise NotNative("it has a partial_rotary_factor without proportional RoPE")
    rope = config.rope(features.get("head_dim", config.head_dim), parameters)
    bias = config.flag("attention_bias")
    return config.attention(
        rope=rope, window=window, qkv_bias=bias, output_bias=bias, qk_norm=True, **features
    )


def _gemma(config: ConfigReader, blocks: list[SandwichSpec], **features: Any) -> DecoderSpec:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.get("hidden_act")  # Some checkpoints have it too, and transformers ignores it.
    return config.decoder(
        blocks,
        embedding_scale=config.size("hidden_size") ** 0.5,
        logit_softcap=config.get("final_logit_softcapping"),
        **features,
    )
