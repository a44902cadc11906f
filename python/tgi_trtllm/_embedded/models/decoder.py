"""The one decoder behind every native family: an embedding, blocks, and a head."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import Recurrent
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Norm, Normed, Residual
from tgi_trtllm._embedded.layers.attention import Attention
from tgi_trtllm._embedded.layers.base import LoadContext, Sublayer, SublayerSpec
from tgi_trtllm._embedded.layers.layer_inputs import LayerEmbeddingSpec
from tgi_trtllm._embedded.layers.lora import EmbeddingLora, HeadLora
from tgi_trtllm._embedded.layers.mla import Mla
from tgi_trtllm._embedded.layers.moe import MoeSpec
from tgi_trtllm._embedded.layers.sandwich import SandwichSpec
from tgi_trtllm._embedded.models.base import Forward
from tgi_trtllm._embedded.parallel import RankLimit
from tgi_trtllm._embedded.weights.loader import WeightLoader
from tgi_trtllm._embedded.weights.vocabulary import Vocabulary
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

    @property
    def has_experts(self) -> bool:
        return isinstance(self.feed_forward, MoeSpec)

    @property
    def rank_limit(self) -> RankLimit:
        return min(self.mixer.rank_limit, self.feed_forward.rank_limit)

    def load(self, context: LoadContext, name: str) -> Block:
        return Block(
            context.norm(f"{name}.input_layernorm"),
            self.mixer.load(context, name),
            context.norm(f"{name}.post_attention_layernorm"),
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
    blocks: Sequence[BlockSpec | SandwichSpec]
    zero_centred_norms: bool = False
    """Whether norms multiply by one plus their weight."""
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Of what each sublayer adds to the stream."""
    logit_divisor: float = 1.0
    logit_softcap: float | None = None
    layer_embedding: LayerEmbeddingSpec | None = None
    mtp: BlockSpec | None = None
    """The block of its multi-token prediction head, if the family may have one."""

    def context(self, weights: WeightLoader) -> LoadContext:
        # The stream is kept divided by `residual_scale`, so that no sublayer has to apply it. Norms
        # undo that, if their epsilon is divided too.
        eps = self.norm_eps / self.residual_scale**2
        return LoadContext(
            weights, self.hidden_size, eps, self.max_positions, self.zero_centred_norms
        )


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: WeightLoader) -> None:
        self.spec, self.depth, self.hidden_size = spec, len(spec.blocks), spec.hidden_size
        self.vocab_size, self.max_positions = spec.vocab_size, spec.max_positions
        self.context = context = spec.context(weights)
        self.dtype = weights.tensors.dtype
        vocabulary = Vocabulary(spec.vocab_size, weights.parallel)
        tables = ["model.embed_tokens", "lm_head"]
        if spec.tied:  # Either may be the one that was saved.
            tables = list(filter(weights.tensors.has_weight, tables)) or tables[:1]
        self.embedding = weights.embedding(tables[0], vocabulary, spec.hidden_size)
        # Gemma was trained with its scale rounded to the activations' type.
        rounded_scale = float(torch.tensor(spec.embedding_scale, dtype=self.dtype))
        self._embedding_scale = rounded_scale / spec.residual_scale
        self._layer_embedding = spec.layer_embedding and spec.layer_embedding.load(context)
        self.blocks = [
            block.load(context, f"model.layers.{index}")
            for index, block in enumerate(track(spec.blocks, "Loading weights"))
        ]
        self._last_write = max(
            index
            for index, block in enumerate(self.blocks)
            if not isinstance(block.mixer, Attention) or block.mixer.params.stores
        )
        self._norm = context.norm("model.norm")
        size, self._embedding_lora = spec.hidden_size, None
        outputs = weights.embedding(tables[1], vocabulary, size) if tables[1:] else self.embedding
        self.head = weights.head(outputs)
        if bank := weights.lora:
            self.head = HeadLora.reserve(bank, self.head, outputs, size)
            if "embed_tokens" in bank.targets:
                self._embedding_lora = EmbeddingLora.reserve(bank, self.embedding, size)
        self.attention: Sequence[AttentionParams] = tuple(context.attention)
        self.recurrent: Sequence[Recurrent] = context.recurrent
        self.kernel_sizes: Set[int] = context.kernel_sizes
        limits = (linear.unrounded_tokens for linear in weights.linear_types)
        self.unrounded_tokens = min(filter(None, limits), default=None)

    def embed(self, tokens: Tensor, batch: Batch) -> Tensor:
        return self.embedding(tokens, batch)

    def forward(self, batch: Batch, aux_layers: Sequence[int] = ()) -> Forward:
        stream, states = Residual(self.embed(batch.tokens, batch)), {}
        if self._embedding_lora and batch.adapters:
            stream.value += self._embedding_lora(batch.tokens, batch.adapters)
        if self._embedding_scale != 1:
            stream.value *= self._embedding_scale
        if images := batch.images:
            given = images.embeddings[0] / self.spec.residual_scale
            stream.value = torch.where(images.mask[:, None], given, stream.value)
        if self._layer_embedding:
            batch = replace(batch, layer_inputs=self._layer_embedding(stream.value, batch))
        for index, block in enumerate(self.blocks):
            if index in aux_layers:
                states[index] = stream.settle() * self.spec.residual_scale
            stops = batch.stops_early and index == self._last_write
            if stops and isinstance(block.mixer, Attention | Mla):
                block.mixer.store(Normed(stream, block.mixer_norm), batch)
                hidden = stream.settle()
                return Forward(hidden, None, partial(self._finish, hidden, batch.layer_inputs))
            block(stream, batch)
            if images and index + 1 < len(images.embeddings):
                stream.settle().add_(images.embeddings[index + 1])
        hidden = stream.settle()
        if self.depth in aux_layers:
            states[self.depth] = hidden * self.spec.residual_scale
        if self.depth + 1 in aux_layers:
            states[self.depth + 1] = materialize(batch.gpu, Normed(stream, self._norm))
        aux_states = [states[layer] for layer in aux_layers]
        return Forward(hidden, torch.stack(aux_states, dim=1) if aux_states else None)

    def _finish(
        self, hidden: Tensor, layer_inputs: Tensor | None, rows: Tensor, batch: Batch
    ) -> None:
        """The first of these blocks writes the rows' cache entries again."""
        if layer_inputs is not None:
            batch = replace(batch, layer_inputs=layer_inputs[rows])
        stream = Residual(hidden[rows])
        for block in self.blocks[self._last_write :]:
            block(stream, batch)
        hidden.index_copy_(0, rows, stream.settle())

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        logits, cap = (
            self.head(Normed(Residual(hidden), self._norm), batch),
            self.spec.logit_softcap,
        )
        if (divisor := self.spec.logit_divisor * (cap or 1)) != 1:
            logits /= divisor
        return logits.tanh_().mul_(cap) if cap else logits
