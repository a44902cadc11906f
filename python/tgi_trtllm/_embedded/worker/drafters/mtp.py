"""Multi-token prediction (MTP): a block that was trained with the model, and saved beside it."""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Normed, Residual
from tgi_trtllm._embedded.layers.attention import Attention
from tgi_trtllm._embedded.models.decoder import BlockSpec, Decoder
from tgi_trtllm._embedded.worker.drafters.rollout import normalize, roll_out
from tgi_trtllm._embedded.worker.state import DeviceState
from tgi_trtllm._model.config import decoder_config


def has_mtp_head(model: Decoder, saved: dict[str, Any]) -> bool:
    """transformers drops it, so a fine-tuned checkpoint has none though its config says so."""
    tensors = model.context.weights.tensors
    if tensors.saved is None:
        return bool(decoder_config(saved).get("mtp_num_hidden_layers"))
    return tensors.has_weight("mtp.fc")


class MtpDrafter:
    key_lookahead = 1
    """Its cache entry at a position is made from the model's state there and the next token."""

    def __init__(self, model: Decoder, block: BlockSpec, slots: int) -> None:
        # Adapters are trained without this head, which only guesses.
        context = replace(model.context, weights=replace(model.context.weights, lora=None))
        size = model.spec.hidden_size
        self._model = model
        self._embedding_norm = context.norm("mtp.pre_fc_norm_embedding")
        self._hidden_norm = context.norm("mtp.pre_fc_norm_hidden")
        self._fc = context.weights.linear("mtp.fc", size, 2 * size)
        self._block = block.load(context, "mtp.layers.0")
        self._attention = cast(Attention, self._block.mixer)
        self._norm = context.norm("mtp.norm")
        self.aux_layers: Sequence[int] = (model.depth + 1,)
        self.attention: Sequence[AttentionParams] = [self._attention.params]
        self.kernel_sizes: Set[int] = context.kernel_sizes
        # For each slot, the state that its newest token was sampled from.
        self._newest = torch.zeros(
            slots + 1, size, dtype=model.dtype, device=context.weights.tensors.device
        )

    def propose(
        self, state: DeviceState, slots: Tensor, split_size: Tensor, kv_splits: int
    ) -> None:
        roll_out(self._step, self._newest[slots], state, slots, split_size, kv_splits)

    def observe(
        self, batch: Batch, aux_states: Tensor, following: Tensor, newest: Tensor | None
    ) -> None:
        # With one layer, keys and values depend only on the inputs: no attention or MLP is needed.
        stream = self._merge(aux_states[:, 0], following, batch)
        self._attention.store(Normed(stream, self._block.mixer_norm), batch)
        if newest is not None:
            self._newest[batch.slots[newest]] = aux_states[newest, 0]

    def _step(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        stream = self._merge(hidden, batch.tokens, batch)
        self._block(stream, batch)
        hidden = materialize(batch.gpu, Normed(stream, self._norm))
        return self._model.head(hidden, batch).argmax(dim=-1), hidden

    def _merge(self, hidden: Tensor, tokens: Tensor, batch: Batch) -> Residual:
        embedded = self._model.embed(tokens, batch)
        pairs = (embedded, self._embedding_norm), (hidden, self._hidden_norm)
        both = torch.cat([normalize(x, norm, batch) for x, norm in pairs], dim=1)
        return Residual(self._fc(both, batch))
