"""Paged attention in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.norm_act.reference import rms_norm, unit_rms
from tgi_trtllm._embedded.kernels.operands import FP8, FP8_MAX


def store_kv(qkv: Tensor, layer: AttentionParams, batch: Batch) -> None:
    """Normalises and rotates queries and keys in place, and caches keys and values."""
    heads, first_key = qkv.view(len(qkv), -1, layer.head_dim), layer.heads * layer.query_step
    queries = heads[:, : first_key : layer.query_step]
    keys, values = heads[:, first_key:].tensor_split(2, dim=1)
    table, rows, shifts = batch.rotation(layer.rope, layer.rope_axes)
    if shifts is not None:
        rows = rows + shifts[batch.slots]
    for x, norm in (queries, layer.query_norm), (keys, layer.key_norm):
        if norm:
            x.copy_(rms_norm(x, norm))
        if table is not None:
            pairs, span = layer.rope_pairs
            rotate(x[..., :pairs], x[..., span : span + pairs], table[rows])
    if layer.query_scales is not None:
        queries *= layer.query_scales[batch.positions, None, None]
    if batch.layer_cache(layer.layer).entries.dtype == FP8:
        is_late = batch.positions[:, None, None] >= layer.rounded_from
        queries.copy_(torch.where(is_late, _round_heads(queries.float()), queries))
    if layer.value_norm and layer.query_norm:
        values.copy_(unit_rms(values, layer.query_norm.eps))
    if layer.stores:
        write_cache(heads[:, first_key:].unflatten(1, (2, layer.kv_heads)), layer, batch)


def _round_heads(heads: Tensor) -> Tensor:
    """To FP8, after a power of two has brought each one's largest value to between 128 and 256."""
    _, exponents = heads.abs().amax(-1, keepdim=True).clamp_min(2**-60).frexp()
    units = torch.exp2(exponents - 8.0)
    return (heads / units).to(FP8).float() * units


def rotate(low: Tensor, high: Tensor, angles: Tensor) -> None:
    """In place. Both are [tokens, heads, pairs]."""
    cos, sin = angles[:, None].chunk(2, dim=-1)
    rotated = low * cos - high * sin, high * cos + low * sin
    low[:], high[:] = rotated


def write_cache(new: Tensor, layer: AttentionParams, batch: Batch) -> None:
    """`new` has an entry for each token."""
    entries, _, slot_mapping = batch.layer_cache(layer.layer)
    new = new.permute(1, 2, 0, 3)
    if entries.dtype == FP8:
        scales = torch.tensor(layer.cache_scales(entries)[: len(new)], device=new.device)
        new = (new / scales.view(-1, 1, 1, 1)).clamp(-FP8_MAX, FP8_MAX).to(FP8)
    _indexable(entries).index_copy_(2, slot_mapping, _indexable(new))


def attend(qkv: Tensor, layer: AttentionParams, batch: Batch) -> Tensor:
    """Attention of each token over its sequence. `store_kv` has seen `qkv`."""
    entries, block_table, _ = batch.layer_cache(layer.layer)
    key_scale, value_scale = layer.cache_scales(entries)
    heads = qkv.view(len(qkv), -1, layer.head_dim)[:, : layer.heads * layer.query_step]
    queries = heads[:, :: layer.query_step]
    outputs, ahead = [], batch.ahead if layer.bidirectional else None
    for tokens, slot, positions in batch.runs:
        oldest = max(positions.start + 1 - layer.window, 0) if layer.window else 0
        context = torch.arange(oldest, positions.stop, device=qkv.device)
        where = block_table[slot][context // PAGE_SIZE] * PAGE_SIZE + context % PAGE_SIZE
        cached = _indexable(entries).index_select(2, where).view(entries.dtype).to(qkv.dtype)
        reach = 0 if ahead is None else ahead[tokens, None]
        outputs.append(_attend_run(queries[tokens], cached[0], cached[-1], layer, key_scale, reach))
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    if layer.gated:
        output = output * heads[:, 1::2].flatten(1).sigmoid()
    return output if value_scale == 1.0 else output * value_scale


def _indexable(tensor: Tensor) -> Tensor:
    """PyTorch's indexing kernels do not all take FP8."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


def _attend_run(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    layer: AttentionParams,
    key_scale: float,
    ahead: Tensor | int,
) -> Tensor:
    tokens, context = len(queries), keys.shape[1]
    # The heads that share a key become rows of one matmul, so that no key is copied.
    grouped = queries.transpose(0, 1).reshape(layer.kv_heads, -1, layer.head_dim)
    visible = None
    if tokens > 1:
        positions = torch.arange(context, device=keys.device)
        distance = positions[-tokens:, None] - positions
        visible = (distance >= -ahead) & (distance < (layer.window or context))
        visible = visible.repeat(layer.heads // layer.kv_heads, 1)
    scale = layer.scale * key_scale
    if layer.softcap or layer.sinks is not None:
        scores = grouped @ keys.mT * scale
        if layer.softcap:
            scores = torch.tanh(scores / layer.softcap) * layer.softcap
        if visible is not None:
            scores = scores.masked_fill(~visible, -torch.inf)
        if layer.sinks is not None:
            sinks = layer.sinks.repeat_interleave(tokens).view(layer.kv_heads, -1, 1)
            scores = torch.cat([scores, sinks], dim=-1)
        output = scores.softmax(dim=-1)[..., :context].to(values.dtype) @ values
    else:
        output = functional.scaled_dot_product_attention(
            grouped[None], keys[None], values[None], attn_mask=visible, scale=scale
        )
    return output.reshape(layer.heads, tokens, -1).transpose(0, 1).reshape(tokens, -1)
