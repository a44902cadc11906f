"""EAGLE-3: one decoder layer that guesses from the model's own hidden states."""

from collections.abc import Callable, Sequence, Set

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Normed, Residual
from tgi_trtllm._embedded.layers.base import LoadContext
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.weights.loader import WeightLoader
from tgi_trtllm._embedded.weights.tensors import Tensors
from tgi_trtllm._embedded.weights.vocabulary import Vocabulary
from tgi_trtllm._embedded.worker.drafters.eagle_config import EagleConfig
from tgi_trtllm._embedded.worker.drafters.rollout import normalize, roll_out
from tgi_trtllm._embedded.worker.state import DeviceState
from tgi_trtllm._errors import UserError


class EagleDrafter:
    key_lookahead = 1
    """Its cache entry at a position is made from the model's states there and the next token."""

    def __init__(
        self, config: EagleConfig, weights: WeightLoader, target: CausalModel, slots: int
    ) -> None:
        decoder, has = config.decoder, weights.tensors.has
        size, eps, target_size = decoder.hidden_size, decoder.norm_eps, config.target_hidden_size
        if (target.vocab_size, target.hidden_size) != (decoder.vocab_size, target_size):
            raise UserError(
                f"The draft is for a model of width {target_size} with {decoder.vocab_size} "
                f"tokens, but this one has width {target.hidden_size} and "
                f"{target.vocab_size} tokens. Use a draft that was trained for this model."
            )
        self.aux_layers: Sequence[int] = config.aux_layers
        self._config = config
        self._embed: Callable[[Tensor, Batch], Tensor] = target.embed
        if weights.tensors.has_weight("embed_tokens") or size != target_size:
            own = Vocabulary(decoder.vocab_size, weights.parallel)
            self._embed = weights.embedding("embed_tokens", own, size)

        count = len(config.aux_layers)
        self._aux_norms = [
            weights.norm(f"fc_norm.{index}", target_size, eps)
            for index in range(count * config.fc_norm)
        ]
        fused = count * target_size
        self._fc_norm = weights.norm("input_norm", fused, eps) if config.norm_before_fc else None
        self._fc = weights.linear("fc", size, fused, bias=has("fc.bias"))

        name = "layers.0" if has("layers.0.hidden_norm.weight") else "midlayer"
        context = LoadContext(weights, size, eps, target.max_positions)
        context.attention += target.attention
        self._embedding_norm = weights.norm(f"{name}.input_layernorm", size, eps)
        self._hidden_norm = weights.norm(f"{name}.hidden_norm", size, eps)
        self._attention = config.attention.load(context, name, inputs=2 * size)
        self._mlp_norm = weights.norm(f"{name}.post_attention_layernorm", size, eps)
        self._mlp = config.mlp.load(context, name)
        self._norm = weights.norm("norm", size, eps)
        drafted = Vocabulary(config.draft_vocab_size, weights.parallel)
        self._head = drafted.head(
            weights.column_parallel([("lm_head", drafted.size, drafted.share)], size)
        )
        self._target_ids = _target_ids(weights.tensors, config.draft_vocab_size, target.vocab_size)
        self.attention: Sequence[AttentionParams] = [self._attention.params]
        self.kernel_sizes: Set[int] = context.kernel_sizes
        # For each slot, the fused states that its newest token was sampled from.
        self._newest = self._target_ids.new_zeros(slots + 1, size, dtype=target.dtype)

    def propose(
        self, state: DeviceState, slots: Tensor, split_size: Tensor, kv_splits: int
    ) -> None:
        roll_out(self._step, self._newest[slots], state, slots, split_size, kv_splits)

    def _step(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = self._inputs(hidden, batch.tokens, batch)
        self._attention(x, stream, batch)
        self._mlp(Normed(stream, self._mlp_norm), stream, batch)
        normed = Normed(stream, self._norm)
        drafts = self._target_ids[self._head(normed, batch).argmax(dim=-1)]
        return drafts, materialize(
            batch.gpu, normed
        ) if self._config.norm_output else stream.settle()

    def observe(
        self, batch: Batch, aux_states: Tensor, following: Tensor, newest: Tensor | None
    ) -> None:
        # With one layer, keys and values depend only on the inputs: no attention or MLP is needed.
        states = aux_states.flatten(1)
        if self._fc_norm:
            states = normalize(states, self._fc_norm, batch)
        if self._aux_norms:
            parts = zip(states.chunk(len(self.aux_layers), dim=1), self._aux_norms, strict=True)
            states = torch.cat([normalize(x.contiguous(), norm, batch) for x, norm in parts], 1)
        hidden = self._fc(states, batch)
        self._attention.store(self._inputs(hidden, following, batch)[0], batch)
        if newest is not None:
            self._newest[batch.slots[newest]] = hidden[newest]

    def _inputs(self, hidden: Tensor, tokens: Tensor, batch: Batch) -> tuple[Tensor, Residual]:
        """What attention reads, and the residual stream that it adds to."""
        embedded = normalize(self._embed(tokens, batch), self._embedding_norm, batch)
        normed = normalize(hidden, self._hidden_norm, batch)
        stream = Residual(normed if self._config.norm_before_residual else hidden)
        return torch.cat([embedded, normed], dim=1), stream


def _target_ids(tensors: Tensors, draft_size: int, target_size: int) -> Tensor:
    """The model's id for each token of the draft's smaller vocabulary. `d2t` holds offsets."""
    ids, offsets = torch.arange(draft_size), tensors.find("d2t")
    if offsets is not None and offsets.shape == ids.shape:
        ids += offsets.long()
    elif offsets is not None or (tensors.saved is not None and draft_size != target_size):
        raise UserError(f"The draft has {draft_size} tokens but no d2t tensor of that size.")
    if ids.min() < 0 or ids.max() >= target_size:
        raise UserError("The draft's d2t tensor points outside the model's vocabulary.")
    return ids.to(tensors.device)
