"""A mixture of SwiGLU experts. Every rank has a share of each expert's intermediate channels."""

from dataclasses import dataclass

from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.moe.reference import route, run_experts
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Residual
from tgi_trtllm._embedded.layers.base import LoadContext
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.weights.formats.dense import DenseLinear


@dataclass(frozen=True, slots=True)
class Moe:
    router: DenseLinear
    gate_up: Tensor
    down: Tensor
    top_k: int
    renormalize: bool
    parallel: Parallel

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        x = materialize(batch.gpu, x)
        valid = batch.slots != batch.padding_slot
        routing = route(self.router(x, batch), valid, self.top_k, self.renormalize)
        stream.add(self.parallel.all_reduce(run_experts(x, routing, self.gate_up, self.down)))


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    intermediate_size: int
    """Of one expert."""
    renormalize: bool = True
    """Whether the weights of a token's experts are scaled to sum to one."""
    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def load(self, context: LoadContext, block: str) -> Moe:
        weights, hidden = context.weights, context.hidden_size
        # transformers 5 can save all experts as one tensor, and then always under `mlp`.
        fused = weights.tensors.has(f"{block}.mlp.experts.gate_up_proj")
        name = f"{block}.{'mlp' if fused else self.module}"
        gate_up, down = weights.experts(
            f"{name}.experts", self.projections, self.experts, hidden, self.intermediate_size
        )
        router = DenseLinear(weights.tensor(f"{name}.gate.weight", self.experts, hidden))
        context.capturable = False
        return Moe(router, gate_up, down, self.top_k, self.renormalize, weights.parallel)
