"""MLA in plain PyTorch. Queries are [tokens, heads, size], and end in the part that rotates."""

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention.reference import attend, rotate, write_cache
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.mla.params import MlaParams
from tgi_trtllm._embedded.kernels.norm_act.reference import rms_norm


def store_latent(queries: Tensor, entries: Tensor, layer: MlaParams, batch: Batch) -> None:
    """Rotates the queries in place. Normalises, rotates and caches each token's entry."""
    latent, key = entries[:, None].split([layer.latent_dim, layer.rotated_dim], dim=-1)
    if layer.key_norm:
        latent.copy_(rms_norm(latent, layer.key_norm))
    if layer.rope is not None:
        for x in queries[..., -layer.rotated_dim :], key:
            low, high = (x[..., ::2], x[..., 1::2]) if layer.interleaved else x.chunk(2, dim=-1)
            rotate(low, high, layer.rope[batch.positions])
    write_cache(entries[:, None, None], layer, batch)


def attend_latent(absorbed: Tensor, queries: Tensor, layer: MlaParams, batch: Batch) -> Tensor:
    """`absorbed` is [heads, tokens, latent size]: the unrotated part of the queries, in the
    latent's space. The result is [tokens, heads, latent size]."""
    whole = torch.cat([absorbed.transpose(0, 1), queries[..., -layer.rotated_dim :]], dim=-1)
    return attend(whole, layer, batch).view_as(whole)[..., : layer.latent_dim]
