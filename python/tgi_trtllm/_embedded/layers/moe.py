"""A mixture of SwiGLU experts. Every rank has a share of each expert's intermediate channels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.matmul.reference import MAX_GEMV_TOKENS
from tgi_trtllm._embedded.kernels.moe import add_experts, route, router_logits
from tgi_trtllm._embedded.kernels.moe.sizes import kernel_sizes
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Residual
from tgi_trtllm._embedded.layers.base import LoadContext
from tgi_trtllm._embedded.parallel import Parallel


@dataclass(frozen=True, slots=True)
class Moe:
    router: Tensor
    gate_up: Tensor
    down: Tensor
    top_k: int
    renormalize: bool
    parallel: Parallel

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        gpu = batch.gpu
        # GEMVs fuse the norm. Beyond them, the router and the experts share one.
        if len(stream.value) > MAX_GEMV_TOKENS:
            x = materialize(gpu, x)
        logits = router_logits(gpu, x, self.router)
        routing = route(
            gpu, logits, batch.slots, batch.padding_slot, self.top_k, renormalize=self.renormalize
        )
        if self.parallel.size == 1:
            add_experts(gpu, x, routing, self.gate_up, self.down, stream.settle())
        else:
            partial = torch.zeros_like(stream.value)
            add_experts(gpu, x, routing, self.gate_up, self.down, partial)
            stream.add(self.parallel.all_reduce(partial))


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
        router = weights.tensor(f"{name}.gate.weight", self.experts, hidden)
        context.sublayer_sizes.update(kernel_sizes(self.experts, self.top_k))
        return Moe(router, gate_up, down, self.top_k, self.renormalize, weights.parallel)
