"""EAGLE-3: one decoder layer that guesses from the model's own hidden states.

Its cache entry at a position is made from the model's states there and the token after it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.operands import Attention, Batch, Residual, locate
from tgi_trtllm._embedded.kernels.reference import Kernels
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.models.decoder import Layer
from tgi_trtllm._embedded.weights.loader import Weights
from tgi_trtllm._embedded.worker.drafters.eagle_config import EagleConfig
from tgi_trtllm._embedded.worker.state import State
from tgi_trtllm._errors import UserError


class EagleDrafter:
    def __init__(
        self,
        config: EagleConfig,
        weights: Weights,
        target: CausalModel,
        kernels: Kernels,
        slots: int,
    ) -> None:
        decoder = config.decoder
        width, eps, tapped = decoder.width, decoder.norm_eps, config.target_width
        if (target.vocab_size, tapped) != (decoder.vocab_size, target.embedding.shape[1]):
            raise UserError(
                f"The draft is for a model of width {tapped} with {decoder.vocab_size} tokens, but "
                f"this one has width {target.embedding.shape[1]} and {target.vocab_size} tokens. "
                "Use a draft that was trained for this model."
            )
        self.taps: Sequence[int] = config.taps
        self._config = config
        self._kernels = kernels
        self._embedding = target.embedding
        if weights.has("embed_tokens.weight") or width != tapped:
            self._embedding = weights.tensor("embed_tokens.weight", decoder.vocab_size, width)

        taps = len(config.taps)
        self._tap_norms = [
            weights.norm(f"fc_norm.{tap}", tapped, eps) for tap in range(taps * config.fc_norm)
        ]
        self._input_norm = config.norm_before_fc and weights.norm("input_norm", taps * tapped, eps)
        self._fuse = weights.linear({"fc": width}, taps * tapped, bias=weights.has("fc.bias"))
        name = "layers.0" if weights.has("layers.0.hidden_norm.weight") else "midlayer"
        rope = decoder.rope.table(target.max_positions, weights.device)
        self._layer = Layer.load(weights, name, decoder, rope, decoder.windows[0], 2 * width)
        self._hidden_norm = weights.norm(f"{name}.hidden_norm", width, eps)
        self._norm = weights.norm("norm", width, eps)
        self._head = weights.linear({"lm_head": config.draft_vocab_size}, width)
        self._target_ids = _target_ids(weights, config.draft_vocab_size, target.vocab_size)
        self.attention: Sequence[Attention] = [self._layer.attention]
        # For each slot, the fused states of the row that its newest token was sampled from.
        self._newest = self._embedding.new_zeros(slots + 1, width)

    def propose(self, state: State, slots: Tensor, split_size: Tensor, splits: int) -> None:
        kernels, rows = self._kernels, len(slots)
        row = torch.arange(rows, device=slots.device)
        tiles = torch.stack([row, torch.ones_like(row)], dim=1)
        steps = torch.arange(state.next_tokens.shape[1] - 1, device=slots.device)[:, None]
        positions = (state.last_position[slots] - 1).clamp(min=0) + steps
        slot_mapping = locate(state.table, slots, positions)
        hidden, drafts = self._newest[slots], [state.next_tokens[:, 0][slots]]
        for position, location in zip(positions, slot_mapping, strict=True):
            batch = Batch(
                drafts[-1], slots, position, location, state.table, tiles, rows, splits, split_size
            )
            stream, qkv = self._project(hidden, batch.tokens)
            self._layer.finish(kernels, stream, qkv, batch)
            logits = kernels.project(stream, self._norm, self._head)
            drafts.append(self._target_ids[logits.argmax(dim=-1)])
            normed = self._config.norm_output
            hidden = kernels.normalize(stream, self._norm) if normed else stream.settle()
        state.next_tokens[slots] = torch.stack(drafts, dim=1)

    def observe(self, batch: Batch, taps: Tensor, following: Tensor, newest: Tensor | None) -> None:
        # With one layer, keys and values depend only on the inputs: no attention or MLP is needed.
        kernels = self._kernels
        states = taps.flatten(1)
        if self._input_norm:
            states = kernels.normalize(Residual(states), self._input_norm)
        if self._tap_norms:
            parts = zip(states.chunk(len(self.taps), dim=1), self._tap_norms, strict=True)
            normed = [kernels.normalize(Residual(part.contiguous()), norm) for part, norm in parts]
            states = torch.cat(normed, dim=1)
        hidden = kernels.linear(states, self._fuse)
        kernels.store(self._project(hidden, following)[1], self._layer.attention, batch)
        if newest is not None:
            self._newest[batch.slots[newest]] = hidden[newest]

    def _project(self, hidden: Tensor, tokens: Tensor) -> tuple[Residual, Tensor]:
        kernels = self._kernels
        embedded = Residual(self._embedding.index_select(0, tokens))
        normed = kernels.normalize(Residual(hidden), self._hidden_norm)
        both = torch.cat([kernels.normalize(embedded, self._layer.attention_norm), normed], dim=1)
        stream = Residual(normed if self._config.norm_before_residual else hidden)
        return stream, kernels.linear(both, self._layer.qkv)


def _target_ids(weights: Weights, draft_size: int, target_size: int) -> Tensor:
    """The model's id for each token of the draft's smaller vocabulary. `d2t` holds offsets."""
    ids = torch.arange(draft_size)
    if weights.tensors is not None and (draft_size != target_size or weights.has("d2t")):
        if not weights.has("d2t") or weights.tensors["d2t"].shape != ids.shape:
            raise UserError(f"The draft has {draft_size} tokens but no d2t tensor of that size.")
        ids += weights.tensors["d2t"].long().cpu()
    if ids.min() < 0 or ids.max() >= target_size:
        raise UserError("The draft's d2t tensor points outside the model's vocabulary.")
    return ids.to(weights.device)
