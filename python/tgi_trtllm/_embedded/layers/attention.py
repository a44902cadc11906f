"""Grouped-query attention over the paged KV cache. Ranks share it by heads."""

from dataclasses import dataclass

from torch import Tensor

from tgi_trtllm._embedded.kernels.attention import attend, store_kv
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.operands import Activations, Residual
from tgi_trtllm._embedded.layers.base import LoadContext
from tgi_trtllm._embedded.layers.rope import Rope
from tgi_trtllm._embedded.weights.linear import Linear


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Linear
    params: AttentionParams
    output: Linear

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        qkv = self.store(x, batch)
        self.output.add_to(stream, attend(batch.gpu, qkv, self.params, batch), batch)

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

    def load(self, context: LoadContext, block: str, inputs: int | None = None) -> Attention:
        """`inputs` is the size of what it reads, if that is not the hidden size."""
        weights, hidden, size = context.weights, context.hidden_size, self.head_dim
        name, queries, keys = f"{block}.self_attn", self.heads * size, self.kv_heads * size
        query_share = weights.parallel.share(f"{name}.q_proj", queries, size)
        key_share = weights.parallel.share(f"{name}.k_proj", keys, size, replicates=True)
        query_norm, key_norm = (
            weights.norm(f"{name}.{which}_norm", size, context.norm_eps) if self.qk_norm else None
            for which in "qk"
        )
        params = AttentionParams(
            layer=len(context.attention),
            heads=(query_share.stop - query_share.start) // size,
            kv_heads=(key_share.stop - key_share.start) // size,
            head_dim=size,
            scale=size**-0.5,
            window=self.window if self.window and self.window < context.max_positions else None,
            rope=None if self.rope is None else context.rope_table(self.rope),
            query_norm=query_norm,
            key_norm=key_norm,
            key_scale=weights.cache_scale(name, "k"),
            value_scale=weights.cache_scale(name, "v"),
        )
        context.attention.append(params)
        modules = {
            f"{name}.q_proj": (queries, query_share),
            f"{name}.k_proj": (keys, key_share),
            f"{name}.v_proj": (keys, key_share),
        }
        return Attention(
            weights.column_parallel(modules, inputs or hidden, bias=self.qkv_bias),
            params,
            weights.row_parallel(
                f"{name}.o_proj", hidden, queries, query_share, bias=self.output_bias
            ),
        )
