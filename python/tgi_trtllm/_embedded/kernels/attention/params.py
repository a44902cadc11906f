"""One attention layer as the kernels see it, and the tile sizes that a batch is cut into."""

from dataclasses import dataclass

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
    """float32 [positions, head_dim]: cosines, then sines."""
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    key_scale: float = 1.0
    """An FP8 cache holds keys divided by this."""
    value_scale: float = 1.0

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
