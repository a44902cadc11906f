"""One MLA layer as the kernels see it."""

from dataclasses import dataclass

from tgi_trtllm._embedded.cache.specs import Paged
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams


@dataclass(frozen=True, slots=True, kw_only=True)
class MlaParams(AttentionParams):
    """Multi-query attention with one cached head: the latent, then a rotated key. All of it is the
    key, and the latent is also the value. `key_norm` is the latent's."""

    latent_dim: int
    interleaved: bool
    """Whether RoPE's pairs are neighbours."""

    @property
    def rotated_dim(self) -> int:
        return self.head_dim - self.latent_dim

    @property
    def cache_spec(self) -> Paged:
        return Paged((1, 1, self.head_dim))
