"""One Gated DeltaNet layer as the kernels see it."""

from dataclasses import dataclass

from torch import Tensor

from tgi_trtllm._embedded.cache.specs import Recurrent
from tgi_trtllm._embedded.kernels.operands import Norm

L2_EPS = 1e-6
"""Of the norms that give queries and keys a length of one."""


@dataclass(frozen=True, slots=True)
class DeltaNetParams:
    layer: int
    """Its index among the recurrent layers."""
    key_heads: int
    value_heads: int
    """Each key head serves consecutive ones."""
    key_dim: int
    value_dim: int
    convolution: Tensor
    """[taps, channels of Q, K and V], the oldest tap first."""
    decay_rate: Tensor
    """float32 [value heads]"""
    decay_bias: Tensor
    norm: Norm

    @property
    def channels(self) -> int:
        return self.convolution.shape[1]

    @property
    def cache_spec(self) -> Recurrent:
        state = self.value_heads, self.value_dim, self.key_dim
        return Recurrent(state, self.channels + 2 * self.value_heads, len(self.convolution) - 1)
