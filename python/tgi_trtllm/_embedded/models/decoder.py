"""The one decoder behind every native family: an embedding, pre-norm blocks, and a head."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Norm, Normed, Residual
from tgi_trtllm._embedded.layers.base import LoadContext, Sublayer, SublayerSpec
from tgi_trtllm._embedded.models.base import Forward
from tgi_trtllm._embedded.weights.formats.dense import DenseLinear
from tgi_trtllm._embedded.weights.loader import WeightLoader
from tgi_trtllm._progress import track


@dataclass(frozen=True, slots=True)
class Block:
    mixer_norm: Norm
    mixer: Sublayer
    feed_forward_norm: Norm
    feed_forward: Sublayer

    def __call__(self, stream: Residual, batch: Batch) -> None:
        self.mixer(Normed(stream, self.mixer_norm), stream, batch)
        self.feed_forward(Normed(stream, self.feed_forward_norm), stream, batch)


@dataclass(frozen=True)
class BlockSpec:
    mixer: SublayerSpec
    feed_forward: SublayerSpec

    def load(self, context: LoadContext, name: str) -> Block:
        weights, size, eps = context.weights, context.hidden_size, context.norm_eps
        return Block(
            weights.norm(f"{name}.input_layernorm", size, eps),
            self.mixer.load(context, name),
            weights.norm(f"{name}.post_attention_layernorm", size, eps),
            self.feed_forward.load(context, name),
        )


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    max_positions: int
    tied: bool
    """Whether the embedding is the head too."""
    blocks: Sequence[BlockSpec]


class Decoder:
    capturable = True

    def __init__(self, spec: DecoderSpec, weights: WeightLoader) -> None:
        self.vocab_size, self.max_positions = spec.vocab_size, spec.max_positions
        context = LoadContext(weights, spec.hidden_size, spec.norm_eps, spec.max_positions)
        vocabulary = (spec.vocab_size, spec.hidden_size)
        self.embedding = weights.tensor("model.embed_tokens.weight", *vocabulary)
        self.blocks = [
            block.load(context, f"model.layers.{index}")
            for index, block in enumerate(track(spec.blocks, "Loading weights"))
        ]
        self._norm = weights.norm("model.norm", spec.hidden_size, spec.norm_eps)
        # The head is never quantized: its rounding would land directly on the logits.
        tied = spec.tied and not weights.tensors.has("lm_head.weight")
        self._head = DenseLinear(
            self.embedding if tied else weights.tensor("lm_head.weight", *vocabulary)
        )
        self.attention: Sequence[AttentionParams] = context.attention
        self.kernel_sizes: Set[int] = context.kernel_sizes
        limits = (linear.unrounded_tokens for linear in weights.linear_types)
        self.unrounded_tokens = min(filter(None, limits), default=None)

    def forward(self, batch: Batch, aux_layers: Sequence[int] = ()) -> Forward:
        stream = Residual(self.embedding.index_select(0, batch.tokens))
        states, depth = {}, len(self.blocks)
        for index, block in enumerate(self.blocks):
            if index in aux_layers:
                states[index] = stream.settle().clone()
            block(stream, batch)
        hidden = states[depth] = stream.settle()
        if depth + 1 in aux_layers:
            states[depth + 1] = materialize(batch.gpu, Normed(stream, self._norm))
        aux_states = [states[layer] for layer in aux_layers]
        return Forward(hidden, torch.stack(aux_states, dim=1) if aux_states else None)

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self._head(Normed(Residual(hidden), self._norm), batch)
