"""Gated DeltaNet: linear attention with a recurrent state. Ranks share it by heads."""

from dataclasses import dataclass

import torch

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.delta_net import gated_delta_net
from tgi_trtllm._embedded.kernels.delta_net.params import DeltaNetParams
from tgi_trtllm._embedded.kernels.operands import Activations, Residual
from tgi_trtllm._embedded.layers.base import LoadContext, for_several_readers
from tgi_trtllm._embedded.parallel import RankLimit, scaled, shifted
from tgi_trtllm._embedded.weights.formats.dense import DenseLinear
from tgi_trtllm._embedded.weights.linear import Linear


@dataclass(frozen=True, slots=True)
class DeltaNet:
    qkvz: Linear
    gates: Linear
    params: DeltaNetParams
    output: Linear

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        x = for_several_readers(x, batch)
        # In this order, the large weight is on its way while the small matmul runs.
        gates, qkvz = self.gates(x, batch), self.qkvz(x, batch)
        mixed = gated_delta_net(batch.gpu, qkvz, gates, self.params, batch)
        self.output.add_to(stream, mixed, batch)


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    """Of the convolution."""

    @property
    def rank_limit(self) -> RankLimit:
        return RankLimit.of_heads(self.value_heads)

    def load(self, context: LoadContext, block: str) -> DeltaNet:
        weights, hidden, name = context.weights, context.hidden_size, f"{block}.linear_attn"
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        heads, key_heads = weights.parallel.heads(self.value_heads, self.key_heads)
        key_share, value_share = scaled(key_heads, self.key_dim), scaled(heads, self.value_dim)
        channels = 2 * keys + values
        shares = key_share, shifted(key_share, keys), shifted(value_share, 2 * keys)
        convolution = weights.tensor(f"{name}.conv1d.weight", channels, 1, self.taps)[:, 0]
        params = DeltaNetParams(
            layer=len(context.recurrent),
            key_heads=key_heads.stop - key_heads.start,
            value_heads=heads.stop - heads.start,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            convolution=torch.cat([convolution[share] for share in shares]).T.contiguous(),
            decay_rate=weights.exact(f"{name}.A_log", self.value_heads, slices=(heads,)).exp(),
            decay_bias=weights.exact(f"{name}.dt_bias", self.value_heads, slices=(heads,)),
            norm=weights.norm(f"{name}.norm", self.value_dim, context.norm_eps),
        )
        context.recurrent.append(params.cache_spec)
        modules = [(f"{name}.in_proj_qkv", channels, share) for share in shares]
        # Never quantized: an error in a decay compounds along the sequence.
        gate_modules = [(f"{name}.in_proj_{which}", self.value_heads, heads) for which in "ba"]
        gates = [
            weights.tensor(f"{module}.weight", outputs, hidden, slices=(share,))
            for module, outputs, share in gate_modules
        ]
        return DeltaNet(
            weights.column_parallel([*modules, (f"{name}.in_proj_z", values, value_share)], hidden),
            weights.adapted(DenseLinear(torch.cat(gates)), gate_modules, hidden),
            params,
            weights.row_parallel(f"{name}.out_proj", hidden, values, value_share),
        )
