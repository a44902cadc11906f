"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from tgi_trtllm._embedded.layers.attention import AttentionSpec
from tgi_trtllm._embedded.layers.moe import MoeSpec
from tgi_trtllm._embedded.models.config_reader import ConfigReader
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec


def qwen2(config: ConfigReader) -> DecoderSpec:
    mixers = [config.attention(window=window, qkv_bias=True) for window in config.windows()]
    return config.decoder([BlockSpec(mixer, config.mlp()) for mixer in mixers])


def qwen3(config: ConfigReader) -> DecoderSpec:
    mixers = [_qwen3_attention(config, window) for window in config.windows()]
    return config.decoder([BlockSpec(mixer, config.mlp()) for mixer in mixers])


def qwen3_moe(config: ConfigReader) -> DecoderSpec:
    attention, mlp = _qwen3_attention(config, config.window()), config.mlp()
    moe = MoeSpec(
        experts=config.size("num_experts"),
        top_k=config.size("num_experts_per_tok"),
        intermediate_size=config.size("moe_intermediate_size"),
        renormalize=config.flag("norm_topk_prob"),
    )
    every, dense = config.size("decoder_sparse_step"), config.get("mlp_only_layers")
    sparse = [(layer + 1) % every == 0 and layer not in dense for layer in range(config.layers)]
    return config.decoder([BlockSpec(attention, moe if one else mlp) for one in sparse])


def _qwen3_attention(config: ConfigReader, window: int | None) -> AttentionSpec:
    bias = config.flag("attention_bias")
    return config.attention(window=window, qkv_bias=bias, output_bias=bias, qk_norm=True)
