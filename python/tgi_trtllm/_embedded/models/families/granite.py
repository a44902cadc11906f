"""Granite, dense or with experts: Llama's blocks with four multipliers."""

from tgi_trtllm._embedded.layers.base import SublayerSpec
from tgi_trtllm._embedded.models.config_reader import ConfigReader
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec
from tgi_trtllm._embedded.weights.experts import ExpertNames

_NAMES = (
    ExpertNames(
        "block_sparse_moe.router.layer",
        "block_sparse_moe",
        ("input_linear.weight", "output_linear.weight"),
    ),
    ExpertNames("block_sparse_moe.router", "block_sparse_moe.experts"),
)


def granite(config: ConfigReader) -> DecoderSpec:
    return _granite(config, config.mlp(bias=config.flag("mlp_bias")))


def granite_moe(config: ConfigReader) -> DecoderSpec:
    config.require("position_embedding_type", None, "rope")
    moe = config.moe("num_local_experts", "num_experts_per_tok", "intermediate_size", names=_NAMES)
    return _granite(config, moe)


def _granite(config: ConfigReader, feed_forward: SublayerSpec) -> DecoderSpec:
    bias, scale = config.flag("attention_bias"), config.factor("attention_multiplier")
    block = BlockSpec(config.attention(qkv_bias=bias, output_bias=bias, scale=scale), feed_forward)
    return config.decoder(
        [block] * config.layers,
        embedding_scale=config.factor("embedding_multiplier"),
        residual_scale=config.factor("residual_multiplier"),
        logit_divisor=config.factor("logits_scaling"),
    )
