"""N-gram drafts (prompt lookup) in plain PyTorch."""

import torch
from torch import Tensor

NGRAM = 4
"""The longest suffix that is looked for."""


def draft_ngrams(
    history: Tensor, slots: Tensor, last_position: Tensor, next_tokens: Tensor
) -> None:
    """Fills `next_tokens[slot, 1:]` with what followed the longest earlier occurrence of the
    sequence's last tokens, and the latest of those.

    The sequence is `history[slot]` up to `last_position[slot]`, then `next_tokens[slot, 0]`.
    """
    for slot in slots:
        last = int(last_position[slot])
        if last == 0:
            continue
        earlier = torch.arange(last, device=history.device)
        tokens = torch.cat([history[slot, :last], next_tokens[slot, :1]])
        matching = torch.ones_like(earlier, dtype=torch.bool)
        lengths = torch.zeros_like(earlier)
        for back in range(min(NGRAM, last)):
            matching &= (earlier >= back) & (tokens[earlier - back] == tokens[last - back])
            lengths += matching
        best = int((lengths * last + earlier).argmax())
        # A match near the end repeats with its own period.
        steps = torch.arange(next_tokens.shape[1] - 1, device=history.device)
        next_tokens[slot, 1:] = tokens[best + 1 + steps % (last - best)]
