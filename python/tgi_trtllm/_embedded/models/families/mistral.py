"""Mistral, Ministral and Mixtral."""

from tgi_trtllm._embedded.layers.moe import MoeSpec
from tgi_trtllm._embedded.models.config_reader import ConfigReader
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec


def mistral(config: ConfigReader) -> DecoderSpec:
    block = BlockSpec(config.attention(window=config.window()), config.mlp())
    return config.decoder([block] * config.layers)


def ministral(config: ConfigReader) -> DecoderSpec:
    """transformers also reads a Mistral config that has `layer_types` as this."""
    mixers = [config.attention(window=window) for window in config.windows()]
    return config.decoder([BlockSpec(mixer, config.mlp()) for mixer in mixers])


def mixtral(config: ConfigReader) -> DecoderSpec:
    moe = MoeSpec(
        experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        intermediate_size=config.size("intermediate_size"),
        module="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    block = BlockSpec(config.attention(window=config.window()), moe)
    return config.decoder([block] * config.layers)
