"""Gumbel noise as a pure function of seed, position and token id.

The token with the highest `logit / temperature + noise` is an exact sample. As the noise has no
state, a seed gives the same tokens in any batch, after preemption, and under speculation.
"""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _mix(word: Tensor) -> Tensor:
    """A bijection on 32 bits in which every input bit flips about half of the output's.
    The constants are those of Chris Wellons's public-domain search for such functions."""
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)


def gumbel(seeds: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """The arguments broadcast against each other."""
    first = _mix((_mix(seeds & _WORD) + positions) & _WORD)
    second = _mix((_mix(((seeds >> 32) & _WORD) ^ first) + positions) & _WORD)
    bits = _mix(_mix((token_ids + first) & _WORD) ^ second)
    uniform = (bits.double() + 0.5) / 2**32
    return -torch.log(-torch.log1p(-uniform)).float()
