"""A step's inputs in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import KvCache

PLACEHOLDER_ID = -1
"""In place of a token that only the device has. Its offset counts from the slot's last position."""


class Tables(NamedTuple):
    """As in `DeviceState`."""

    last_position: Tensor
    next_tokens: Tensor
    history: Tensor
    cache: KvCache


def prepare_inputs(
    given: Tensor, slots: Tensor, offsets: Tensor, tables: Tables
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens, their positions and the slot mappings, and extends the history."""
    decodes = given == PLACEHOLDER_ID
    positions = torch.addcmul(offsets, tables.last_position[slots], decodes)
    tokens = torch.where(decodes, tables.next_tokens[slots, offsets * decodes], given)
    tables.history[slots, positions] = tokens.int()
    return tokens, positions, tables.cache.locate(slots, positions)
