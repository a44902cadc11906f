"""Llama 2 and 3, and the many models that are saved as one."""

from tgi_trtllm._embedded.models.config_reader import ConfigReader
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec


def llama(config: ConfigReader) -> DecoderSpec:
    bias = config.flag("attention_bias")
    attention = config.attention(qkv_bias=bias, output_bias=bias)
    block = BlockSpec(attention, config.mlp(bias=config.flag("mlp_bias")))
    return config.decoder([block] * config.layers)
