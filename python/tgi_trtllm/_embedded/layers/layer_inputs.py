"""Gemma's per-layer embeddings: a token brings a small input of its own to every layer."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.norm_act import add_normed, materialize
from tgi_trtllm._embedded.kernels.operands import Gated, Norm, Normed, Residual
from tgi_trtllm._embedded.layers.base import LoadContext
from tgi_trtllm._embedded.weights.linear import Linear
from tgi_trtllm._embedded.weights.vocabulary import Embedding, Vocabulary


@dataclass(frozen=True, slots=True)
class LayerEmbedding:
    embedding: Embedding
    """A token's row has every layer's input."""
    projection: Linear
    norm: Norm

    def __call__(self, embedded: Tensor, batch: Batch) -> Tensor:
        """[tokens, layers, size]"""
        tokens, size = batch.tokens, len(self.norm.weight)
        if images := batch.images:
            tokens = tokens.masked_fill(images.mask, images.stand_in_token)
        own = self.embedding(tokens, batch).view(len(tokens), -1, size)
        projected = self.projection(embedded, batch).view(-1, size) * embedded.shape[1] ** -0.5
        normed = materialize(batch.gpu, Normed(Residual(projected), self.norm)).view_as(own)
        return normed.add_(own, alpha=size**0.5).mul_(0.5**0.5)


@dataclass(frozen=True)
class LayerEmbeddingSpec:
    vocab_size: int
    layers: int
    size: int

    def load(self, context: LoadContext) -> LayerEmbedding:
        weights, width = context.weights, self.layers * self.size
        vocabulary = Vocabulary(self.vocab_size, weights.parallel)
        return LayerEmbedding(
            weights.embedding("model.embed_tokens_per_layer", vocabulary, width),
            weights.linear("model.per_layer_model_projection", width, context.hidden_size),
            context.norm("model.per_layer_projection_norm", self.size),
        )


@dataclass(frozen=True, slots=True)
class LayerInput:
    layer: int
    gate: Linear
    projection: Linear
    norm: Norm

    def add_to(self, stream: Tensor, scale: float, batch: Batch) -> None:
        """Then it scales the stream."""
        own = cast(Tensor, batch.layer_inputs)[:, self.layer]
        gated = Gated(torch.cat([self.gate(stream, batch), own], dim=1), "geglu")
        add_normed(batch.gpu, stream, [(self.projection(gated, batch), None)], self.norm, scale)


@dataclass(frozen=True)
class LayerInputSpec:
    layer: int
    size: int

    def load(self, context: LoadContext, block: str) -> LayerInput:
        linear, hidden = context.weights.linear, context.hidden_size
        return LayerInput(
            self.layer,
            linear(f"{block}.per_layer_input_gate", self.size, hidden),
            linear(f"{block}.per_layer_projection", hidden, self.size),
            context.norm(f"{block}.post_per_layer_input_norm"),
        )
