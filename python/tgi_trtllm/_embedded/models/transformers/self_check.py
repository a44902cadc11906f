"""A small crowded batch, to compare with the model's own answers before anything is served."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import CacheLayout
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch, KvCache

_STEPS = (
    ((0, 0, 3), (1, 0, 2), (0, 3, 5)),
    ((1, 2, 3), (0, 5, 6), (1, 3, 4)),
    ((1, 4, 6), (0, 6, 8), (1, 6, 8)),
)
"""The sequence, start and end of each step's chunks. Few tokens are at their own position."""
_LENGTH = 8


def check_tokens(vocab_size: int, max_positions: int, device: torch.device) -> Tensor:
    """[sequences, positions]. Special tokens lie at the ends of a vocabulary, and are avoided."""
    generator = torch.Generator().manual_seed(0)
    shape = (2, min(_LENGTH, max_positions))
    return torch.randint(vocab_size // 8, vocab_size // 2, shape, generator=generator).to(device)


def disagreement(
    logits_of: Callable[[Batch], Tensor],
    layers: Sequence[AttentionParams],
    tokens: Tensor,
    expected: Tensor,
    dtype: torch.dtype,
) -> float:
    """How far the logits of mixed batches are from the `expected` ones of whole sequences."""
    # Not the worst token's error: rounding can send one to another expert.
    return float(_errors(_run(logits_of, layers, tokens, dtype, _STEPS), expected).median())


def cross_talk(
    logits_of: Callable[[Batch], Tensor],
    layers: Sequence[AttentionParams],
    tokens: Tensor,
    dtype: torch.dtype,
) -> float:
    """How far a sequence's logits depend on its neighbour, which 16-bit rounding hides from
    `disagreement`.

    A leak shows both when the chunks change places and when the neighbour's tokens change. Rounding
    can show in one: a kernel may treat rows differently, or an expert get more tokens.
    """
    run = partial(_run, logits_of, layers, dtype=dtype)
    usual = run(tokens, steps=_STEPS)
    swapped = run(tokens, steps=[chunks[::-1] for chunks in _STEPS])
    beside_another = run(torch.stack([tokens[0] + 1, tokens[1]]), steps=_STEPS)
    return min(float(_errors(one[1], usual[1]).mean()) for one in (swapped, beside_another))


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each token's, as a share of its logits' spread."""
    errors = (actual - expected.float()).std(dim=-1) / expected.float().std(dim=-1)
    return errors.nan_to_num(torch.inf)


def _run(
    logits_of: Callable[[Batch], Tensor],
    layers: Sequence[AttentionParams],
    tokens: Tensor,
    dtype: torch.dtype,
    steps: Sequence[Sequence[tuple[int, int, int]]],
) -> Tensor:
    """[sequences, positions, vocabulary], through the reference kernels."""
    device, (sequences, length) = tokens.device, tokens.shape
    layout = CacheLayout.of([layer.cache_spec for layer in layers])
    pages = sequences * len(layout.windows)
    cache = KvCache(layout, pages, (sequences, 1), dtype, device)
    first_pages = [(*divmod(page, sequences), 0, page) for page in range(pages)]
    *where, numbers = torch.tensor(cache.table_entries(np.array(first_pages)), device=device).T
    cache.block_tables[tuple(where)] = numbers.int()
    logits: dict[tuple[int, int], Tensor] = {}
    for chunks in steps:
        places = [
            (slot, at) for slot, start, end in chunks for at in range(start, min(end, length))
        ]
        if not places:
            continue
        slots, positions = torch.tensor(places, device=device).unbind(dim=1)
        no_tiles = slots[:0]
        batch = Batch(
            gpu=None,
            cache=cache,
            tokens=tokens[slots, positions],
            slots=slots,
            positions=positions,
            slot_mappings=cache.locate(slots, positions),
            padding_slot=sequences,
            decode_tiles=no_tiles,
            decode_tiled_tokens=0,
            kv_splits=1,
            split_size=no_tiles,
        )
        logits |= dict(zip(places, logits_of(batch).float(), strict=True))
    return torch.stack([logits[place] for place in sorted(logits)]).view(sequences, length, -1)
