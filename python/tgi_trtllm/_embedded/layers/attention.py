"""Grouped-query attention over the paged KV cache. Ranks share it by heads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention import attend, store_kv
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.operands import Activations, Norm, Residual
from tgi_trtllm._embedded.layers.base import LoadContext
from tgi_trtllm._embedded.layers.rope import Rope
from tgi_trtllm._embedded.parallel import RankLimit, scaled
from tgi_trtllm._embedded.weights.linear import Linear


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Linear
    params: AttentionParams
    output: Linear

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        self.output.add_to(stream, self._attend(x, batch), batch)

    def result(self, x: Activations, batch: Batch) -> Tensor:
        return self.output(self._attend(x, batch), batch)

    def _attend(self, x: Activations, batch: Batch) -> Tensor:
        return attend(batch.gpu, self.store(x, batch), self.params, batch)

    def store(self, x: Activations, batch: Batch) -> Tensor:
        """Caches the tokens' keys and values, and returns them after the queries."""
        qkv = self.qkv(x, batch)
        store_kv(batch.gpu, qkv, self.params, batch)
        return qkv


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    """None leaves queries and keys unrotated (NoPE)."""
    window: int | None = None
    """For sliding-window attention: the positions that a query sees, its own included."""
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    """An RMSNorm over each query head and each key head, before RoPE."""
    value_norm: bool = False
    """With `qk_norm`: one without a weight over each value head."""
    keys_as_values: bool = False
    """There is no `v_proj`: values are the keys before their norm and RoPE."""
    scale: float | None = None
    """Of the scores, if it is not one over the root of the head size."""
    query_growth: tuple[float, int] | None = None
    """Llama 4's beta and period: a query is scaled by 1 + beta * ln(1 + position // period)."""
    sinks: bool = False
    gated: bool = False
    """`q_proj` also gives each head a gate for its result."""
    bidirectional: bool = False
    """Whether an image's tokens see each other."""
    shares_cache: int | None = None
    """The earlier attention layer whose keys and values it reads, having none of its own."""

    @property
    def rank_limit(self) -> RankLimit:
        return RankLimit.of_heads(self.heads)

    def load(self, context: LoadContext, block: str, inputs: int | None = None) -> Attention:
        """`inputs` is the size of what it reads, if that is not the hidden size."""
        weights, hidden, size = context.weights, context.hidden_size, self.head_dim
        name, keys, query_step = f"{block}.self_attn", self.kv_heads * size, 1 + self.gated
        queries = self.heads * size * query_step
        head_share, kv_heads = weights.parallel.heads(self.heads, self.kv_heads)
        modules = [(f"{name}.q_proj", queries, scaled(head_share, size * query_step))]
        query_norm = context.norm(f"{name}.q_norm", size) if self.qk_norm else None
        if self.shares_cache is None:
            key_share = scaled(kv_heads, size)
            projections = "kk" if self.keys_as_values else "kv"
            modules += [(f"{name}.{which}_proj", keys, key_share) for which in projections]
            params = self._params(context, name, head_share, key_share, query_norm)
            context.attention.append(params)
        else:
            source = context.attention[self.shares_cache]
            params = replace(source, stores=False, query_norm=query_norm, key_norm=None)
        results = scaled(head_share, size)
        return Attention(
            weights.column_parallel(modules, inputs or hidden, bias=self.qkv_bias),
            params,
            weights.row_parallel(
                f"{name}.o_proj", hidden, self.heads * size, results, bias=self.output_bias
            ),
        )

    def _params(
        self, context: LoadContext, name: str, heads: slice, keys: slice, query_norm: Norm | None
    ) -> AttentionParams:
        weights, size = context.weights, self.head_dim
        sinks = query_scales = None
        if self.sinks:
            sinks = weights.exact(f"{name}.sinks", self.heads, slices=(heads,))
        if self.query_growth:
            beta, period = self.query_growth
            positions = torch.arange(context.max_positions, device=weights.tensors.device)
            query_scales = 1 + beta * torch.log1p(positions // period)
        return AttentionParams(
            layer=len(context.attention),
            heads=heads.stop - heads.start,
            kv_heads=(keys.stop - keys.start) // size,
            head_dim=size,
            scale=size**-0.5 if self.scale is None else self.scale,
            window=self.window if self.window and self.window < context.max_positions else None,
            rope=None if self.rope is None else context.rope_table(self.rope),
            rope_span=self.rope.span if self.rope else 0,
            rope_axes=self.rope.axes(weights.tensors.device) if self.rope else None,
            bidirectional=self.bidirectional,
            query_norm=query_norm,
            key_norm=context.norm(f"{name}.k_norm", size) if self.qk_norm else None,
            key_scale=weights.cache_scale(name, "k"),
            value_scale=weights.cache_scale(name, "v"),
            value_norm=self.value_norm,
            query_scales=query_scales,
            sinks=sinks,
            gated=self.gated,
        )
