"""Qwen2, Qwen2.5, Qwen3, Qwen3-VL and Qwen3.5 (which 3.6 and 3.8 are too), dense or not."""

from dataclasses import replace

from tgi_trtllm._embedded.layers.attention import AttentionSpec
from tgi_trtllm._embedded.layers.base import SublayerSpec
from tgi_trtllm._embedded.layers.delta_net import DeltaNetSpec
from tgi_trtllm._embedded.layers.mlp import MlpSpec
from tgi_trtllm._embedded.layers.rope import Rope
from tgi_trtllm._embedded.models.config_reader import ConfigReader, NotNative
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec

_EXPERT_SIZES = "num_experts", "num_experts_per_tok", "moe_intermediate_size"


def qwen2(config: ConfigReader) -> DecoderSpec:
    mixers = [config.attention(window=window, qkv_bias=True) for window in config.windows()]
    return config.decoder([BlockSpec(mixer, config.mlp()) for mixer in mixers])


def qwen3(config: ConfigReader) -> DecoderSpec:
    mixers = [_qwen3_attention(config, window) for window in config.windows()]
    return config.decoder([BlockSpec(mixer, config.mlp()) for mixer in mixers])


def qwen3_moe(config: ConfigReader) -> DecoderSpec:
    attention = _qwen3_attention(config, config.window())
    return _qwen3_moe(config, attention, renormalize=config.flag("norm_topk_prob"))


def qwen3_vl(config: ConfigReader) -> DecoderSpec:
    return config.decoder([BlockSpec(_qwen3_vl_attention(config), config.mlp())] * config.layers)


def qwen3_vl_moe(config: ConfigReader) -> DecoderSpec:
    config.require("norm_topk_prob", True, None)
    return _qwen3_moe(config, _qwen3_vl_attention(config), renormalize=True)


def _qwen3_moe(config: ConfigReader, attention: AttentionSpec, *, renormalize: bool) -> DecoderSpec:
    mlp, moe = config.mlp(), config.moe(*_EXPERT_SIZES, renormalize=renormalize)
    every, dense = config.size("decoder_sparse_step"), config.get("mlp_only_layers")
    sparse = [(layer + 1) % every == 0 and layer not in dense for layer in range(config.layers)]
    return config.decoder([BlockSpec(attention, moe if one else mlp) for one in sparse])


def qwen3_5(config: ConfigReader) -> DecoderSpec:
    return _qwen3_5(config, config.mlp())


def qwen3_5_moe(config: ConfigReader) -> DecoderSpec:
    config.get("intermediate_size")  # No layer is dense.
    shared = MlpSpec(config.size("shared_expert_intermediate_size"), module="mlp.shared_expert")
    return _qwen3_5(config, config.moe(*_EXPERT_SIZES, shared=shared, gates_shared=True))


def _qwen3_5(config: ConfigReader, feed_forward: SublayerSpec) -> DecoderSpec:
    rotated = int(config.head_dim * (config.rope_setting("partial_rotary_factor") or 1))
    rope = replace(_multimodal_rope(config, rotated, (11, 11, 10)), span=rotated // 2)
    bias = config.flag("attention_bias")
    attention = config.attention(
        rope=rope, qkv_bias=bias, output_bias=bias, qk_norm=True, gated=True
    )
    value_heads, key_heads = config.heads("linear_num_value_heads", "linear_num_key_heads")
    sizes = "linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"
    delta_net = DeltaNetSpec(key_heads, value_heads, *map(config.size, sizes))
    full = BlockSpec(attention, feed_forward)
    blocks = {"full_attention": full, "linear_attention": BlockSpec(delta_net, feed_forward)}
    types = config.per_layer("layer_types")
    if "full_attention" not in types or set(types) - blocks.keys():
        raise NotNative(f"layer_types has {', '.join(sorted(set(types)))}")
    return config.decoder([blocks[kind] for kind in types], zero_centred_norms=True, mtp=full)


def _qwen3_attention(config: ConfigReader, window: int | None) -> AttentionSpec:
    bias = config.flag("attention_bias")
    return config.attention(window=window, qkv_bias=bias, output_bias=bias, qk_norm=True)


def _qwen3_vl_attention(config: ConfigReader) -> AttentionSpec:
    rope = _multimodal_rope(config, config.head_dim, (24, 20, 20))
    return replace(_qwen3_attention(config, None), rope=rope)


def _multimodal_rope(config: ConfigReader, channels: int, default: tuple[int, ...]) -> Rope:
    config.rope_setting("mrope_interleaved")  # transformers interleaves whatever it says.
    sections = config.rope_setting("mrope_section") or default
    if len(sections) != 3:
        raise NotNative(f"mrope_section is {sections!r}")
    return replace(config.rope(channels), sections=tuple(sections))
