"""gpt-oss: attention sinks, alternating windows, and experts with biases and a clamped SwiGLU."""

from tgi_trtllm._embedded.kernels.operands import GLU_ALPHA, GLU_LIMIT
from tgi_trtllm._embedded.models.config_reader import ConfigReader
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec
from tgi_trtllm._embedded.weights.experts import ExpertNames


def gpt_oss(config: ConfigReader) -> DecoderSpec:
    # transformers 4 has no such settings, only these values.
    config.require("swiglu_alpha", GLU_ALPHA, None)
    config.require("swiglu_limit", GLU_LIMIT, None)
    moe = config.moe(
        *("num_local_experts", "num_experts_per_tok", "intermediate_size"),
        glu="clamped_swiglu",
        router_bias=True,
        names=[ExpertNames("mlp.router", interleaved=True)],
    )
    bias = config.flag("attention_bias")
    mixers = [
        config.attention(window=window, qkv_bias=bias, output_bias=bias, sinks=True)
        for window in config.windows()
    ]
    return config.decoder([BlockSpec(mixer, moe) for mixer in mixers])
