"""The one decoder behind Llama, Mistral, Qwen2 and Qwen3."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import Attention, Batch, Linear, Norm, Residual
from tgi_trtllm._embedded.kernels.reference import Kernels
from tgi_trtllm._embedded.models.base import Forward
from tgi_trtllm._embedded.models.config import DecoderConfig
from tgi_trtllm._embedded.progress import track
from tgi_trtllm._embedded.weights.loader import Weights


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    output: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear

    @staticmethod
    def load(
        weights: Weights, name: str, config: DecoderConfig, rope: Tensor, window: int, inputs: int
    ) -> "Layer":
        """`inputs` is the width that attention reads."""
        width, eps, size = config.width, config.norm_eps, config.head_dim
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        queries, keys = config.heads * size, config.kv_heads * size
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        gate_up = dict.fromkeys([f"{mlp}.gate_proj", f"{mlp}.up_proj"], config.intermediate_size)
        return Layer(
            attention_norm=weights.norm(f"{name}.input_layernorm", width, eps),
            qkv=weights.linear(qkv, inputs, bias=config.qkv_bias),
            attention=Attention(
                heads=config.heads,
                kv_heads=config.kv_heads,
                head_dim=size,
                scale=size**-0.5,
                window=window,
                rope=rope,
                query_norm=weights.norm(f"{attn}.q_norm", size, eps) if config.qk_norm else None,
                key_norm=weights.norm(f"{attn}.k_norm", size, eps) if config.qk_norm else None,
                key_scale=weights.cache_scale(attn, "k"),
                value_scale=weights.cache_scale(attn, "v"),
            ),
            output=weights.linear({f"{attn}.o_proj": width}, queries, bias=config.output_bias),
            mlp_norm=weights.norm(f"{name}.post_attention_layernorm", width, eps),
            gate_up=weights.linear(gate_up, width, bias=config.mlp_bias),
            down=weights.linear(
                {f"{mlp}.down_proj": width}, config.intermediate_size, bias=config.mlp_bias
            ),
        )

    def finish(self, kernels: Kernels, stream: Residual, qkv: Tensor, batch: Batch) -> None:
        """Everything after the projection to queries, keys and values."""
        kernels.store(qkv, self.attention, batch)
        kernels.accumulate(stream, kernels.attend(qkv, self.attention, batch), self.output)
        kernels.feed_forward(stream, self.mlp_norm, self.gate_up, self.down)


class Decoder:
    capturable = True

    def __init__(self, config: DecoderConfig, weights: Weights, kernels: Kernels) -> None:
        self.vocab_size = config.vocab_size
        self.max_positions = config.rope.max_positions
        self._kernels = kernels
        vocabulary = (config.vocab_size, config.width)
        self.embedding = weights.tensor("model.embed_tokens.weight", *vocabulary)
        rope = config.rope.table(self.max_positions, weights.device)
        self._layers = [
            Layer.load(weights, f"model.layers.{index}", config, rope, window, config.width)
            for index, window in enumerate(track(config.windows, "Loading weights"))
        ]
        self._norm = weights.norm("model.norm", config.width, config.norm_eps)
        # The head stays wide under FP8: its rounding would land directly on the logits.
        tied = config.tied and not weights.has("lm_head.weight")
        self._head = Linear(
            self.embedding if tied else weights.tensor("lm_head.weight", *vocabulary)
        )
        self.attention: Sequence[Attention] = [layer.attention for layer in self._layers]
        self.has_fp8_weights = any(
            linear.scale is not None
            for layer in self._layers
            for linear in (layer.qkv, layer.output, layer.gate_up, layer.down)
        )
        widths = (
            4 * config.intermediate_size + 6 * config.width + 5 * config.heads * config.head_dim
        )
        self.row_bytes = widths * weights.dtype.itemsize

    def forward(self, batch: Batch, taps: Sequence[int] = ()) -> Forward:
        kernels = self._kernels
        stream = Residual(self.embedding.index_select(0, batch.tokens))
        tapped = {}
        for index, layer in enumerate(self._layers):
            if index in taps:
                tapped[index] = stream.settle().clone()
            qkv = kernels.project(stream, layer.attention_norm, layer.qkv)
            layer.finish(kernels, stream, qkv, batch)
        hidden = tapped[len(self._layers)] = stream.settle()
        if len(self._layers) + 1 in taps:
            tapped[len(self._layers) + 1] = kernels.normalize(stream, self._norm)
        return Forward(hidden, torch.stack([tapped[tap] for tap in taps], dim=1) if taps else None)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._kernels.project(Residual(hidden), self._norm, self._head)
