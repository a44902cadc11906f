"""Every kernel in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_trtllm._embedded.kernels.operands import (
    FP8,
    FP8_MAX,
    MIN_SCALE,
    NGRAM,
    Attention,
    Batch,
    Linear,
    Norm,
    Quantized,
    Residual,
    SamplerInput,
    SamplerOutput,
    locate,
)
from tgi_trtllm._embedded.kernels.sample.noise import gumbel


class Kernels:
    def normalize(self, stream: Residual, norm: Norm) -> Tensor:
        return _rms_norm(stream.settle(), norm)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if linear.scale is None:
            return functional.linear(x, linear.weight, linear.bias)
        if linear.quantizes(len(x)):
            values, scale = quantize_rows(x)
            product = functional.linear(values.float(), linear.weight.float()) * scale[:, None]
        else:
            product = functional.linear(x.float(), linear.weight.float())
        product *= linear.scale
        return (product if linear.bias is None else product + linear.bias).to(x.dtype)

    def project(self, stream: Residual, norm: Norm, linear: Linear) -> Tensor:
        """Normalises the stream and multiplies it."""
        return self.linear(self.normalize(stream, norm), linear)

    def accumulate(self, stream: Residual, x: Tensor, linear: Linear) -> None:
        """Adds a product to the stream."""
        stream.settle()
        stream.pending = self.linear(x, linear)

    def feed_forward(self, stream: Residual, norm: Norm, gate_up: Linear, down: Linear) -> None:
        """Adds a SwiGLU block's output to the stream."""
        gate, up = self.project(stream, norm, gate_up).chunk(2, dim=-1)
        self.accumulate(stream, functional.silu(gate) * up, down)

    def store(self, qkv: Tensor, layer: Attention, batch: Batch) -> None:
        """Normalises and rotates queries and keys in place, and caches keys and values."""
        heads = qkv.view(len(qkv), -1, layer.head_dim)
        rotated = heads[:, : layer.heads + layer.kv_heads]
        if layer.query_norm and layer.key_norm:
            queries, keys = rotated[:, : layer.heads], rotated[:, layer.heads :]
            queries.copy_(_rms_norm(queries, layer.query_norm))
            keys.copy_(_rms_norm(keys, layer.key_norm))
        if layer.rope is not None:
            cos, sin = layer.rope[batch.positions, None].chunk(2, dim=-1)
            low, high = rotated.chunk(2, dim=-1)
            rotated.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        entries = heads[:, layer.heads :].unflatten(1, (2, layer.kv_heads)).permute(1, 2, 0, 3)
        if layer.cache.dtype == FP8:
            scales = torch.tensor(layer.cache_scales, device=qkv.device).view(2, 1, 1, 1)
            entries = (entries / scales).clamp(-FP8_MAX, FP8_MAX).to(FP8)
        _movable(layer.cache).index_copy_(2, batch.slot_mapping, _movable(entries))

    def attend(self, qkv: Tensor, layer: Attention, batch: Batch) -> Tensor:
        """Causal attention of each row over its sequence. `store` has seen `qkv`."""
        key_scale, value_scale = layer.cache_scales
        queries = qkv.view(len(qkv), -1, layer.head_dim)[:, : layer.heads]
        outputs = []
        for rows, slot_mapping in batch.runs:
            context = _movable(layer.cache).index_select(2, slot_mapping).view(layer.cache.dtype)
            keys, values = context.to(qkv.dtype)
            outputs.append(_attend_run(queries[rows], keys, values, layer, key_scale))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return output if value_scale == 1.0 else output * value_scale

    def draw(self, logits: Tensor, draw: SamplerInput) -> SamplerOutput:
        logits = logits.float()
        tokens = logits.argmax(dim=-1)
        for row in draw.options[:, 0].nonzero().flatten().tolist():
            scores = truncate(logits[row : row + 1], draw.options[row : row + 1])[0]
            # NaN counts as kept, so that a broken row still yields a token.
            kept = (scores != -torch.inf).nonzero().flatten()
            noise = gumbel(draw.seeds[row], draw.positions[row], kept)
            tokens[row] = kept[(scores[kept] + noise).argmax()]
        normalizers = logits.logsumexp(dim=-1)
        return SamplerOutput(
            tokens, logits.gather(1, tokens[:, None])[:, 0] - normalizers, normalizers
        )

    def draft_ngrams(
        self,
        history: Tensor,
        table: Tensor,
        slots: Tensor,
        last_position: Tensor,
        next_tokens: Tensor,
    ) -> None:
        """Fills `next_tokens[slot, 1:]` with what followed the latest, longest earlier occurrence
        of the
        sequence's last tokens. The sequence is its `history` up to `last_position`, then
        `next_tokens[slot, 0]`.
        """
        for slot in slots:
            last = int(last_position[slot])
            if last == 0:
                continue
            earlier = torch.arange(last, device=history.device)
            tokens = torch.cat([history[locate(table, slot, earlier)], next_tokens[slot, :1]])
            matching = torch.ones_like(earlier, dtype=torch.bool)
            lengths = torch.zeros_like(earlier)
            for back in range(min(NGRAM, last)):
                matching &= (earlier >= back) & (tokens[earlier - back] == tokens[last - back])
                lengths += matching
            best = int((lengths * last + earlier).argmax())
            # A match near the end repeats with its own period.
            steps = torch.arange(next_tokens.shape[1] - 1, device=history.device)
            next_tokens[slot, 1:] = tokens[best + 1 + steps % (last - best)]


def quantize_rows(x: Tensor) -> Quantized:
    wide = x.float()
    scale = (wide.abs().amax(dim=-1) / FP8_MAX).clamp(min=MIN_SCALE)
    return Quantized((wide / scale[:, None]).clamp(-FP8_MAX, FP8_MAX).to(FP8), scale)


def truncate(logits: Tensor, options: Tensor) -> Tensor:
    """Logits over the temperature, with -inf for what top-k, top-p and min-p drop, in that order.
    Equal logits are kept or dropped together."""
    temperature, top_k, top_p, min_p = options[:, :, None].unbind(dim=1)
    scores = (logits - logits.amax(dim=-1, keepdim=True)) / temperature
    floor = min_p.log()
    # Asking a GPU whether the sort is needed would make the host wait for it.
    if logits.is_cuda or bool(((top_k > 0) | (top_p < 1)).any()):
        ranked = scores.sort(dim=-1, descending=True).values
        size = ranked.shape[1]
        kth = ranked.gather(1, torch.where(top_k > 0, top_k.clamp(max=size), size).long() - 1)
        shares = ranked.masked_fill(ranked < kth, -torch.inf).softmax(dim=-1)
        wanted = ((shares.cumsum(dim=-1) < top_p) | (top_p >= 1)).sum(dim=-1, keepdim=True)
        floor = floor.maximum(kth).maximum(ranked.gather(1, wanted.clamp(max=size - 1)))
    return scores.masked_fill(scores < floor, -torch.inf)


def _rms_norm(x: Tensor, norm: Norm) -> Tensor:
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.square().mean(dim=-1, keepdim=True) + norm.eps)
    return scaled.to(x.dtype) * norm.weight


def _movable(tensor: Tensor) -> Tensor:
    """PyTorch's indexing kernels do not all take FP8."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


def _attend_run(
    queries: Tensor, keys: Tensor, values: Tensor, layer: Attention, key_scale: float
) -> Tensor:
    rows, context = len(queries), keys.shape[1]
    # The heads that share a key become rows of one product, so that no key is copied.
    grouped = queries.transpose(0, 1).reshape(layer.kv_heads, -1, layer.head_dim)
    visible = None
    if rows > 1 or 0 < layer.window < context:
        positions = torch.arange(context, device=keys.device)
        distance = positions[-rows:, None] - positions
        visible = (distance >= 0) & (distance < (layer.window or context))
        visible = visible.repeat(layer.heads // layer.kv_heads, 1)
    scale = layer.scale * key_scale
    if layer.softcap:
        scores = torch.tanh(grouped @ keys.mT * (scale / layer.softcap)) * layer.softcap
        if visible is not None:
            scores = scores.masked_fill(~visible, -torch.inf)
        output = scores.softmax(dim=-1) @ values
    else:
        output = functional.scaled_dot_product_attention(
            grouped[None], keys[None], values[None], attn_mask=visible, scale=scale
        )
    return output.reshape(layer.heads, rows, -1).transpose(0, 1).reshape(rows, -1)
