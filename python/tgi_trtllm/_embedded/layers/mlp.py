"""A dense, gated feed-forward network. Ranks share its intermediate channels."""

from dataclasses import dataclass

from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.operands import Activations, Glu, Residual
from tgi_trtllm._embedded.layers.base import LoadContext
from tgi_trtllm._embedded.parallel import RankLimit
from tgi_trtllm._embedded.weights.linear import Linear


@dataclass(frozen=True, slots=True)
class DenseMlp:
    gate_up: Linear
    down: Linear
    glu: Glu = "swiglu"

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        self.down.add_to(stream, self.gate_up.gated(x, self.glu, batch), batch)

    def result(self, x: Activations, batch: Batch) -> Tensor:
        return self.down(self.gate_up.gated(x, self.glu, batch), batch)


@dataclass(frozen=True)
class MlpSpec:
    intermediate_size: int
    bias: bool = False
    glu: Glu = "swiglu"
    module: str = "mlp"

    @property
    def rank_limit(self) -> RankLimit:
        return RankLimit.of_channels(self.intermediate_size)

    def load(self, context: LoadContext, block: str) -> DenseMlp:
        weights, hidden, size = context.weights, context.hidden_size, self.intermediate_size
        name = f"{block}.{self.module}"
        share = weights.parallel.channels(size)
        gate_up = [(f"{name}.{half}_proj", size, share) for half in ("gate", "up")]
        return DenseMlp(
            weights.column_parallel(gate_up, hidden, bias=self.bias),
            weights.row_parallel(f"{name}.down_proj", hidden, size, share, bias=self.bias),
            self.glu,
        )
