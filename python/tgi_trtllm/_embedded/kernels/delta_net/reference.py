"""Gated DeltaNet in plain PyTorch, a token at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.delta_net.params import L2_EPS, DeltaNetParams
from tgi_trtllm._embedded.kernels.norm_act.reference import rms_norm
from tgi_trtllm._embedded.kernels.states import PREFILL


def gated_delta_net(qkvz: Tensor, gates: Tensor, layer: DeltaNetParams, batch: Batch) -> Tensor:
    """`gates` has each value head's write strength, and then each one's decay, as logits."""
    states, rings, runs = batch.layer_states(layer.layer)
    inputs, history = (
        torch.cat([qkvz[:, : layer.channels], gates], dim=1),
        len(layer.convolution) - 1,
    )
    output = qkvz.new_zeros(len(qkvz), layer.value_heads, layer.value_dim)
    for tokens, slot, positions in batch.runs:
        if slot == batch.padding_slot:
            continue
        entry, resume, _ = runs[:, tokens.start].tolist()
        start, ring = positions.start if resume == PREFILL else resume, rings[entry]
        earlier = torch.arange(start - history, positions.start, device=ring.device)
        known = ring[earlier % len(ring)].masked_fill((earlier < 0)[:, None], 0)
        state = states[entry].clone() if start else torch.zeros_like(states[entry])
        steps = zip(*_convolve(torch.cat([known, inputs[tokens]]), layer), strict=True)
        for position, (query, key, value, strength, decay) in enumerate(steps, start):
            if position == positions.start and resume != PREFILL:
                states[entry] = state
            state *= decay
            state.baddbmm_(strength * (value - state @ key), key.mT)
            if position in positions:
                output[tokens.start + position - positions.start] = (state @ query)[..., 0]
        if resume == PREFILL:
            states[entry] = state
        latest = torch.tensor(positions[-len(ring) :], device=ring.device)
        ring[latest % len(ring)] = inputs[tokens][-len(ring) :]
    gate = functional.silu(qkvz[:, layer.channels :].float())
    return (rms_norm(output, layer.norm).flatten(1) * gate).to(qkvz.dtype)


def _convolve(inputs: Tensor, layer: DeltaNetParams) -> list[Tensor]:
    """Each token's query, key, value, write strength and decay, as [value heads, size, 1]. The
    first rows of `inputs` are only the convolution's history."""
    taps, keys = len(layer.convolution), layer.key_heads * layer.key_dim
    windows = inputs[:, : layer.channels].float().unfold(0, taps, 1)
    mixed = functional.silu((windows * layer.convolution.T).sum(dim=-1))
    query_key = mixed[:, : 2 * keys].unflatten(1, (2, layer.key_heads, -1))
    query_key = query_key * torch.rsqrt(query_key.square().sum(dim=-1, keepdim=True) + L2_EPS)
    query, key = query_key.repeat_interleave(layer.value_heads // layer.key_heads, 2).unbind(1)
    value = mixed[:, 2 * keys :].unflatten(1, (layer.value_heads, -1))
    strength, decay = inputs[taps - 1 :, layer.channels :].float().chunk(2, dim=1)
    decay = torch.exp(-layer.decay_rate * functional.softplus(decay + layer.decay_bias))
    parts = query * layer.key_dim**-0.5, key, value, strength.sigmoid()[..., None], decay[..., None]
    return [part[..., None] for part in parts]
