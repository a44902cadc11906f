"""RoPE in plain PyTorch."""

import torch
from torch import Tensor


def rotate(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Queries and keys are [tokens, heads, size], and the others [tokens, width]. The first `width`
    channels of a head rotate, in pairs that lie half the width apart."""
    width = cos.shape[1]

    def rotated(heads: Tensor) -> Tensor:
        x = heads[..., :width].float()
        low, high = x.chunk(2, dim=-1)
        x = x * cos[:, None] + torch.cat([-high, low], dim=-1) * sin[:, None]
        return torch.cat([x.to(heads.dtype), heads[..., width:]], dim=-1)

    return rotated(queries), rotated(keys)
