"""A mixture of experts, and the shared expert that every token may pass beside them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.lora import add_low_rank, project_experts
from tgi_trtllm._embedded.kernels.lora.operands import Factors, projection_sizes
from tgi_trtllm._embedded.kernels.moe import route, router_logits, run_experts
from tgi_trtllm._embedded.kernels.moe.reference import SHARED_LOGITS, Experts, Gating, Routing
from tgi_trtllm._embedded.kernels.moe.sizes import kernel_sizes
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Activations, Gated, Glu, Residual, Weight
from tgi_trtllm._embedded.layers.base import LoadContext, for_several_readers
from tgi_trtllm._embedded.layers.lora import ExpertLora
from tgi_trtllm._embedded.layers.mlp import DenseMlp, MlpSpec
from tgi_trtllm._embedded.parallel import Parallel, RankLimit
from tgi_trtllm._embedded.weights.experts import ExpertNames, ExpertReader
from tgi_trtllm._embedded.weights.lora import adapt
from tgi_trtllm._embedded.weights.mixed_experts import MixedExperts, MixedStack


@dataclass(frozen=True, slots=True)
class Router:
    weight: Tensor
    gating: Gating
    bias: Tensor | None = None
    lora: Factors | None = None

    def __call__(self, x: Activations, batch: Batch) -> Routing:
        # Sigmoid scores lie close together, so they are computed in float32.
        exact = x if self.gating.choice_bias is None else materialize(batch.gpu, x).float()
        logits = adapt(router_logits(batch.gpu, exact, self.weight, self.bias), x, self.lora, batch)
        return route(batch.gpu, logits, batch.slots, batch.padding_slot, self.gating)

    def with_shared(self, gate: Tensor | None) -> "Router":
        if gate is None:
            return replace(self, gating=replace(self.gating, shared="plain"))
        weight = torch.cat([self.weight, gate.expand(SHARED_LOGITS, -1)])
        return replace(self, weight=weight, gating=replace(self.gating, shared="gated"))


@dataclass(frozen=True, slots=True)
class SharedExpert:
    mlp: DenseMlp
    """Its result is not yet summed over the ranks."""
    gate: Tensor | None
    """[1, hidden size]. The sigmoid of its logit scales the result."""
    gate_lora: Factors | None = None

    def result(self, x: Activations, batch: Batch) -> Tensor:
        result = self.mlp.result(x, batch)
        if self.gate is not None:
            logit = adapt(router_logits(batch.gpu, x, self.gate), x, self.gate_lora, batch)
            result *= logit.sigmoid_()
        return result


@dataclass(frozen=True, slots=True)
class Moe:
    router: Router
    experts: Experts | MixedExperts
    parallel: Parallel
    shared: SharedExpert | None = None
    lora: ExpertLora | None = None

    def __call__(self, x: Activations, stream: Residual, batch: Batch) -> None:
        x = for_several_readers(x, batch)
        # It comes first because `x` may read the stream, which the experts change.
        shared = self.shared.result(x, batch) if self.shared else None
        routing = self.router(x, batch)
        if self.parallel.is_split:
            routed = self.routed(x, routing, batch)
            stream.add(self.parallel.all_reduce(routed if shared is None else routed.add_(shared)))
            return
        if fused := self._fused(batch):
            run_experts(batch.gpu, x, routing, fused, stream.settle())
        else:
            stream.add(self._unfused(x, routing, batch))
        if shared is not None:
            stream.add(shared)

    def routed(self, x: Activations, routing: Routing, batch: Batch) -> Tensor:
        """This rank's part of the experts' sum."""
        if fused := self._fused(batch):
            return run_experts(batch.gpu, x, routing, fused)
        return self._unfused(x, routing, batch)

    def _fused(self, batch: Batch) -> Experts | None:
        """Its experts, if the fused kernels can run them for this batch."""
        is_adapted = self.lora and batch.adapters and batch.adapters.on_experts
        return None if is_adapted or isinstance(self.experts, MixedExperts) else self.experts

    def _unfused(self, x: Activations, routing: Routing, batch: Batch) -> Tensor:
        gpu, chosen, experts, on = batch.gpu, routing.experts, self.experts, batch.adapters
        tiles = on.by_assignment(chosen) if on and on.on_experts else None

        def project(
            x: Tensor, weight: Weight | MixedStack, bias: Tensor | None, update: Factors | None
        ) -> Tensor:
            if isinstance(weight, MixedStack):
                y = weight.project(gpu, x, chosen, bias)
            else:
                y = project_experts(gpu, x, chosen, weight, bias)
            if update and tiles:
                add_low_rank(gpu, y, x, update, tiles)
            return y

        x, lora = materialize(gpu, x), self.lora
        gate_up = project(x, experts.gate_up, experts.gate_up_bias, lora.gate_up if lora else None)
        inner = materialize(gpu, Gated(gate_up, experts.glu))
        outputs = project(inner, experts.down, experts.down_bias, lora.down if lora else None)
        weights = routing.weights.to(x.dtype)[:, None]
        return torch.bmm(weights, outputs.unflatten(0, chosen.shape))[:, 0]


@dataclass(frozen=True)
class SigmoidRouting:
    """DeepSeek-V3's. See `Gating`."""

    groups: int
    top_groups: int
    scale: float


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    intermediate_size: int
    """Of one expert."""
    renormalize: bool = True
    """Whether the weights of a token's experts are scaled to sum to one."""
    glu: Glu = "swiglu"
    sigmoid: SigmoidRouting | None = None
    """None routes by softmax."""
    router_bias: bool = False
    shared: MlpSpec | None = None
    gates_shared: bool = False
    names: Sequence[ExpertNames] = (ExpertNames(),)
    """The ways in which the family is saved."""

    @property
    def rank_limit(self) -> RankLimit:
        return RankLimit.of_channels(self.intermediate_size)

    def load(self, context: LoadContext, block: str) -> Moe:
        weights, hidden = context.weights, context.hidden_size
        routers = [f"{block}.{one.router}" for one in self.names]
        reader = ExpertReader(weights, self.experts, hidden, self.intermediate_size)
        experts, shared = reader.read(block, self.names, self.glu), None
        router = self._router(
            context, next(filter(weights.tensors.has_weight, routers), routers[0])
        )
        if self.shared:
            module, gate = f"{block}.{self.shared.module}", None
            if self.gates_shared:
                gate = weights.tensor(f"{module}_gate.weight", 1, hidden)
            # As one more expert, it needs no kernel of its own. Adapters have their room beside it.
            is_alike = self.shared == MlpSpec(
                self.intermediate_size, False, self.glu, self.shared.module
            )
            if is_alike and not weights.lora and (joined := reader.with_shared(experts, module)):
                experts, router = joined, router.with_shared(gate)
            else:
                gate_lora = None if gate is None else weights.factors([f"{module}_gate"], 1, hidden)
                mlp = self.shared.load(context, block)
                shared = SharedExpert(replace(mlp, down=mlp.down.unreduced), gate, gate_lora)
        chosen = self.top_k + bool(router.gating.shared)
        context.sublayer_sizes.update(
            projection_sizes(chosen)
            if isinstance(experts, MixedExperts)
            else kernel_sizes(len(experts.down), chosen)
        )
        router = replace(router, lora=weights.factors(routers, self.experts, hidden))
        shape = self.experts, hidden, self.intermediate_size
        lora = None
        if (bank := weights.lora) and "experts" in bank.targets:
            lora = ExpertLora.reserve(bank, block, self.names, shape, reader.share)
        return Moe(router, experts, weights.parallel, shared, lora)

    def _router(self, context: LoadContext, name: str) -> Router:
        weights, gating = context.weights, Gating(self.top_k, self.renormalize)
        read = weights.exact if self.sigmoid else weights.tensor
        if self.sigmoid:
            choice_bias = read(f"{name}.e_score_correction_bias", self.experts)
            gating = replace(
                gating,
                scales=torch.full_like(choice_bias, self.sigmoid.scale),
                choice_bias=choice_bias,
                groups=self.sigmoid.groups,
                top_groups=self.sigmoid.top_groups,
            )
        bias = read(f"{name}.bias", self.experts) if self.router_bias else None
        return Router(read(f"{name}.weight", self.experts, context.hidden_size), gating, bias)
