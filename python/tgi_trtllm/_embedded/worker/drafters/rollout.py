"""What draft models share: a step takes a hidden state and a token, and guesses the next ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Norm, Normed, Residual
from tgi_trtllm._embedded.worker.state import DeviceState


def roll_out(
    guess: Callable[[Tensor, Batch], tuple[Tensor, Tensor]],
    hidden: Tensor,
    state: DeviceState,
    slots: Tensor,
    split_size: Tensor,
    kv_splits: int,
) -> None:
    """Fills `state.next_tokens[slots, 1:]`. `guess` gives the next tokens and hidden states, and
    `hidden` has those that the newest tokens were sampled from."""
    indexes = torch.arange(len(slots), device=slots.device)
    tiles = torch.stack([indexes, torch.ones_like(indexes)], dim=1)
    steps = torch.arange(state.next_tokens.shape[1] - 1, device=slots.device)[:, None]
    positions = (state.last_position[slots] - 1).clamp(min=0) + steps
    slot_mappings = state.cache.locate(slots, positions)
    drafts = [state.next_tokens[:, 0][slots]]
    for step in range(len(steps)):
        batch = Batch(
            gpu=state.gpu,
            cache=state.cache,
            tokens=drafts[-1],
            slots=slots,
            positions=positions[step],
            slot_mappings=slot_mappings[:, step],
            padding_slot=state.padding_slot,
            decode_tiles=tiles,
            decode_tiled_tokens=len(slots),
            kv_splits=kv_splits,
            split_size=split_size,
        )
        tokens, hidden = guess(hidden, batch)
        drafts.append(tokens)
    state.next_tokens[slots] = torch.stack(drafts, dim=1)


def normalize(x: Tensor, norm: Norm, batch: Batch) -> Tensor:
    return materialize(batch.gpu, Normed(Residual(x), norm))
