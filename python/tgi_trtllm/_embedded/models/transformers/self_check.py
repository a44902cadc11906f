"""A small crowded batch, to compare with the model's own answers before anything is served."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.kernels.operands import Attention, Batch, locate

_STEPS = (((0, 0, 5), (1, 0, 2)), ((1, 2, 3), (0, 5, 6)), ((0, 6, 8), (1, 3, 8)))
"""The sequence, start and end of each step's chunks. Few rows are at their own position."""
_LENGTH = 8


def check_tokens(vocab_size: int, max_positions: int, device: torch.device) -> Tensor:
    """[sequences, positions]. Special tokens lie at the ends of a vocabulary, and are avoided."""
    generator = torch.Generator().manual_seed(0)
    shape = (2, min(_LENGTH, max_positions))
    return torch.randint(vocab_size // 8, vocab_size // 2, shape, generator=generator).to(device)


def disagreement(
    logits_of: Callable[[Batch], Tensor],
    layers: Sequence[Attention],
    tokens: Tensor,
    expected: Tensor,
    dtype: torch.dtype,
) -> float:
    """The typical row's error, as a share of its logits' spread. Not the worst row's: rounding can
    send a token to another expert."""
    device = tokens.device
    for layer in layers:
        shape = (2, layer.kv_heads, len(tokens) * PAGE_SIZE, layer.head_dim)
        layer.cache = torch.zeros(shape, dtype=dtype, device=device)
    table = torch.arange(len(tokens), dtype=torch.int32, device=device)[:, None]
    errors = []
    for chunks in _STEPS:
        rows = [(slot, at) for slot, start, end in chunks for at in range(start, end)]
        if not (rows := [row for row in rows if row[1] < tokens.shape[1]]):
            continue
        slots, positions = torch.tensor(rows, device=device).unbind(dim=1)
        slot_mapping, unused = locate(table, slots, positions), table[:0]
        batch = Batch(
            tokens[slots, positions], slots, positions, slot_mapping, table, unused, 0, 1, unused
        )
        wanted = expected[slots, positions].float()
        errors.append((logits_of(batch).float() - wanted).std(dim=-1) / wanted.std(dim=-1))
    return float(torch.cat(errors).nan_to_num(torch.inf).median())
