"""Mistral, Ministral and Mixtral."""

from tgi_trtllm._embedded.models.config_reader import ConfigReader
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec
from tgi_trtllm._embedded.weights.experts import ExpertNames

_MIXTRAL_NAMES = ExpertNames(
    "block_sparse_moe.gate", "block_sparse_moe.experts", separate=("w1", "w3", "w2")
)


def mistral(config: ConfigReader) -> DecoderSpec:
    block = BlockSpec(config.attention(window=config.window()), config.mlp())
    return config.decoder([block] * config.layers)


def ministral(config: ConfigReader) -> DecoderSpec:
    """transformers also reads a Mistral config that has `layer_types` as this."""
    mixers = [config.attention(window=window) for window in config.windows()]
    return config.decoder([BlockSpec(mixer, config.mlp()) for mixer in mixers])


def ministral3(config: ConfigReader) -> DecoderSpec:
    config.rope_setting("max_position_embeddings")  # A copy, which only validation reads.
    beta = config.rope_setting("llama_4_scaling_beta")
    period = config.rope_setting("original_max_position_embeddings")
    growth = (beta, period) if beta and period else None
    attention = config.attention(window=config.window(), query_growth=growth)
    return config.decoder([BlockSpec(attention, config.mlp())] * config.layers)


def mixtral(config: ConfigReader) -> DecoderSpec:
    names = _MIXTRAL_NAMES, ExpertNames()
    moe = config.moe("num_local_experts", "num_experts_per_tok", "intermediate_size", names=names)
    block = BlockSpec(config.attention(window=config.window()), moe)
    return config.decoder([block] * config.layers)
