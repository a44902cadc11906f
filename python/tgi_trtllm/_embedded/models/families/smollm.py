"""SmolLM3: Llama's blocks, some of which have no position embedding."""

from tgi_trtllm._embedded.models.config_reader import ConfigReader, NotNative
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec


def smollm3(config: ConfigReader) -> DecoderSpec:
    bias = config.flag("attention_bias")
    mlp = config.mlp(bias=config.flag("mlp_bias"))
    windows = config.windows()
    # transformers' masks would apply the window and its FlashAttention would not.
    if not config.flag("use_sliding_window") and any(windows):
        raise NotNative("it has sliding layers, but use_sliding_window is False")
    # Despite its name, the list has 1 for a layer with RoPE.
    mixers = [
        config.attention(rope=bool(rope), window=window, qkv_bias=bias, output_bias=bias)
        for rope, window in zip(config.per_layer("no_rope_layers"), windows, strict=True)
    ]
    return config.decoder([BlockSpec(mixer, mlp) for mixer in mixers])
