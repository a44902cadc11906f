"""SmolLM3: Llama's blocks, some of which have no position embedding."""

from tgi_trtllm._embedded.models.config_reader import ConfigReader
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec


def smollm3(config: ConfigReader) -> DecoderSpec:
    bias = config.flag("attention_bias")
    mlp = config.mlp(bias=config.flag("mlp_bias"))
    # Despite its name, the list has 1 for a layer with RoPE. It may be longer than the model.
    rotates = config.get("no_rope_layers")
    windows = config.windows()
    # With sliding layers but the switch off, transformers' masks apply the window and its
    # FlashAttention does not, so there is no one answer to match.
    config.require("use_sliding_window", *([True] if any(windows) else [True, False]))
    blocks = []
    for layer, window in enumerate(windows):
        rope = {} if rotates[layer] else {"rope": None}
        attention = config.attention(qkv_bias=bias, output_bias=bias, window=window, **rope)
        blocks.append(BlockSpec(attention, mlp))
    return config.decoder(blocks)
