"""Multi-head latent attention (MLA). The cache has one latent for all heads, which is never
expanded: the key projection is absorbed into the queries, and the value projection follows
attention. Ranks share it by heads, and each has the whole cache."""

from dataclasses import dataclass

from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.mla import attend_latent, store_latent
from tgi_trtllm._embedded.kernels.mla.params import MlaParams
from tgi_trtllm._embedded.kernels.operands import Activations, Norm, Normed, Residual
from tgi_trtllm._embedded.layers.base import LoadContext, for_several_readers
from tgi_trtllm._embedded.layers.lora import LatentLora, multiply_heads
from tgi_trtllm._embedded.layers.rope import Rope
from tgi_trtllm._embedded.parallel import RankLimit, scaled
from tgi_trtllm._embedded.weights.linear import Linear

_LATENT_NORM_EPS = 1e-6
"""transformers gives these norms their default, not the config's."""


@dataclass(frozen=True, slots=True)
class Mla:
    query_latent: tuple[Linear, Norm] | None
    query: Linear
    latent: Linear
    to_keys: Tensor
    """[heads, unrotated key size, latent size]"""
    to_values: Tensor
    """[heads, latent size, value size]"""
    params: MlaParams
    output: Linear
    lora: LatentLora | None = None

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        queries = self.store(x, batch)
        key_lora, value_lora = self.lora or (None, None)
        by_head = queries[..., : self.to_keys.shape[1]].transpose(0, 1)
        absorbed = multiply_heads(by_head, self.to_keys, key_lora, batch)
        mixed = attend_latent(batch.gpu, absorbed, queries, self.params, batch)
        values = multiply_heads(mixed.transpose(0, 1), self.to_values, value_lora, batch)
        self.output.add_to(stream, values.transpose(0, 1).flatten(1).contiguous(), batch)

    def store(self, x: Activations, batch: Batch) -> Tensor:
        """Caches the tokens' latents, and returns their queries."""
        x = for_several_readers(x, batch)
        latent = self.latent(x, batch)
        if self.query_latent:
            compress, norm = self.query_latent
            x = Normed(Residual(compress(x, batch)), norm)
        queries: Tensor = self.query(x, batch).unflatten(1, (len(self.to_keys), -1))
        store_latent(batch.gpu, queries, latent, self.params, batch)
        return queries


@dataclass(frozen=True)
class MlaSpec:
    heads: int
    query_rank: int | None
    latent_dim: int
    unrotated_dim: int
    rotated_dim: int
    value_dim: int
    rope: Rope
    interleaved: bool
    """Whether RoPE's pairs are neighbours."""
    scale: float
    bias: bool

    @property
    def rank_limit(self) -> RankLimit:
        return RankLimit.of_heads(self.heads)

    def load(self, context: LoadContext, block: str) -> Mla:
        weights, hidden, name = context.weights, context.hidden_size, f"{block}.self_attn"
        heads, _ = weights.parallel.heads(self.heads, 1)
        entry = self.latent_dim + self.rotated_dim

        def by_heads(size: int) -> tuple[int, slice]:
            return self.heads * size, scaled(heads, size)

        params = MlaParams(
            layer=len(context.attention),
            heads=heads.stop - heads.start,
            kv_heads=1,
            head_dim=entry,
            scale=self.scale,
            rope=context.rope_table(self.rope),
            key_norm=weights.norm(f"{name}.kv_a_layernorm", self.latent_dim, _LATENT_NORM_EPS),
            latent_dim=self.latent_dim,
            interleaved=self.interleaved,
        )
        context.attention.append(params)
        query_latent, query, sizes = None, f"{name}.q_proj", (self.unrotated_dim, self.value_dim)
        if rank := self.query_rank:
            norm = weights.norm(f"{name}.q_a_layernorm", rank, _LATENT_NORM_EPS)
            query_latent = weights.linear(f"{name}.q_a_proj", rank, hidden, bias=self.bias), norm
            query = f"{name}.q_b_proj"
        queries = query, *by_heads(self.unrotated_dim + self.rotated_dim)
        rows, share = by_heads(sum(sizes))
        expansion = weights.tensor(
            f"{name}.kv_b_proj.weight", rows, self.latent_dim, slices=(share,)
        )
        to_keys, to_values = expansion.unflatten(0, (params.heads, -1)).split(sizes, dim=1)
        values, share = by_heads(self.value_dim)
        lora = None
        if bank := weights.lora:
            lora = LatentLora.reserve(
                bank, f"{name}.kv_b_proj", self.heads, heads, self.latent_dim, sizes
            )
        return Mla(
            query_latent,
            weights.column_parallel([queries], rank or hidden),
            weights.linear(f"{name}.kv_a_proj_with_mqa", entry, hidden, bias=self.bias),
            to_keys.contiguous(),
            to_values.mT.contiguous(),
            params,
            weights.row_parallel(f"{name}.o_proj", hidden, values, share, bias=self.bias),
            lora,
        )
