"""One attention layer as the kernels see it, and the tile sizes that a batch is cut into."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from tgi_trtllm._embedded.cache.specs import Paged
from tgi_trtllm._embedded.kernels.operands import FP8, Norm

MAX_KV_SPLITS = 32
"""The most programs that share one decode tile's context."""
PREFILL_TILE = 128
"""Tokens of a long chunk in each prefill tile."""


@dataclass(frozen=True, slots=True)
class AttentionParams:
    layer: int
    """Its index in the KV cache."""
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    """Positions that a query sees, its own included."""
    softcap: float = 0.0
    rope: Tensor | None = None
    """float32 [positions, 2 * pairs]: cosines, then sines. Further channels are not rotated."""
    rope_span: int = 0
    """The distance between a pair's two channels, if that is not half the head."""
    rope_axes: Tensor | None = None
    """With M-RoPE, for each column of `rope`: whether it goes by time (0), row or column."""
    bidirectional: bool = False
    """Whether an image's tokens see each other."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    key_scale: float = 1.0
    """An FP8 cache holds keys divided by this."""
    value_scale: float = 1.0
    value_norm: bool = False
    """An RMSNorm without a weight, with the query norm's epsilon."""
    query_scales: Tensor | None = None
    """float32 [positions]"""
    sinks: Tensor | None = None
    """float32 [heads]: a score that joins the softmax and has no value."""
    gated: bool = False
    """Whether a gate follows each query head. Its sigmoid scales that head's result."""
    stores: bool = True
    """If not, it has only queries, and reads the cache of the earlier layer `layer`."""

    rounded_from: ClassVar[int] = 8192
    """With an FP8 cache, the queries of these later positions are rounded to FP8 too, which halves
    a matmul of Hopper's prefill. Every kernel gets them so, or the prefix cache would matter."""

    @property
    def query_step(self) -> int:
        """From one query to the next in a token's QKV, in heads."""
        return 1 + self.gated

    @property
    def new_kv_heads(self) -> int:
        """Those in a token's QKV."""
        return self.kv_heads * self.stores

    @property
    def rope_pairs(self) -> tuple[int, int]:
        """How many pairs rotate, and the distance between a pair's two channels."""
        half = self.head_dim // 2
        return half if self.rope is None else self.rope.shape[1] // 2, self.rope_span or half

    @property
    def cache_spec(self) -> Paged:
        return Paged((2, self.kv_heads, self.head_dim), self.window)

    def cache_scales(self, entries: Tensor) -> tuple[float, float]:
        return (self.key_scale, self.value_scale) if entries.dtype == FP8 else (1.0, 1.0)

    @property
    def decode_tile_queries(self) -> int:
        """Queries in a decode tile, counting each head that shares a key. Tensor cores need 16."""
        return max(16, 1 << (self.heads // self.kv_heads - 1).bit_length())

    @property
    def decode_tile_tokens(self) -> int:
        return self.decode_tile_queries // (self.heads // self.kv_heads)
