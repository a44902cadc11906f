"""A dense SwiGLU feed-forward network. Ranks share its intermediate channels."""

from dataclasses import dataclass

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.operands import Activations, Residual
from tgi_trtllm._embedded.layers.base import LoadContext
from tgi_trtllm._embedded.weights.linear import Linear


@dataclass(frozen=True, slots=True)
class DenseMlp:
    gate_up: Linear
    down: Linear

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        self.down.add_to(stream, self.gate_up.gated(x, batch), batch)


@dataclass(frozen=True)
class MlpSpec:
    intermediate_size: int
    bias: bool = False

    def load(self, context: LoadContext, block: str) -> DenseMlp:
        weights, hidden, size = context.weights, context.hidden_size, self.intermediate_size
        name = f"{block}.mlp"
        share = weights.parallel.share(name, size)
        gate_up = dict.fromkeys([f"{name}.gate_proj", f"{name}.up_proj"], (size, share))
        return DenseMlp(
            weights.column_parallel(gate_up, hidden, bias=self.bias),
            weights.row_parallel(f"{name}.down_proj", hidden, size, share, bias=self.bias),
        )
