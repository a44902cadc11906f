"""Gemma's block, in which each sublayer has a norm after it as well as before."""

from dataclasses import dataclass, replace

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.norm_act import add_normed
from tgi_trtllm._embedded.kernels.operands import Norm, Normed, Residual
from tgi_trtllm._embedded.layers.attention import Attention, AttentionSpec
from tgi_trtllm._embedded.layers.base import LoadContext
from tgi_trtllm._embedded.layers.layer_inputs import LayerInput, LayerInputSpec
from tgi_trtllm._embedded.layers.mlp import DenseMlp, MlpSpec
from tgi_trtllm._embedded.layers.moe import Moe, MoeSpec
from tgi_trtllm._embedded.parallel import RankLimit


@dataclass(frozen=True, slots=True)
class ExpertBranch:
    """Experts beside the MLP. Each of the two has a norm of its own before they are summed."""

    moe: Moe
    router_norm: Norm
    before: Norm
    after: Norm
    after_mlp: Norm


@dataclass(frozen=True, slots=True)
class SandwichBlock:
    mixer_norm: Norm
    mixer: Attention
    after_mixer: Norm
    before_mlp: Norm
    mlp: DenseMlp
    after_mlp: Norm
    experts: ExpertBranch | None
    layer_input: LayerInput | None
    scale: float
    """Of the whole stream, at the end."""

    def __call__(self, stream: Residual, batch: Batch) -> None:
        gpu, value, experts = batch.gpu, stream.settle(), self.experts
        mixed = self.mixer.result(Normed(stream, self.mixer_norm), batch)
        add_normed(gpu, value, [(mixed, None)], self.after_mixer)
        dense = self.mlp.result(Normed(stream, self.before_mlp), batch)
        branches = [(dense, experts.after_mlp if experts else None)]
        if experts:
            routing = experts.moe.router(Normed(stream, experts.router_norm), batch)
            routed = experts.moe.routed(Normed(stream, experts.before), routing, batch)
            branches.append((experts.moe.parallel.all_reduce(routed), experts.after))
        add_normed(gpu, value, branches, self.after_mlp, 1.0 if self.layer_input else self.scale)
        if self.layer_input:
            self.layer_input.add_to(value, self.scale, batch)


@dataclass(frozen=True)
class SandwichSpec:
    mixer: AttentionSpec
    feed_forward: MlpSpec
    moe: MoeSpec | None = None
    layer_input: LayerInputSpec | None = None
    scaled: bool = False
    """Whether it has a `layer_scalar`."""

    @property
    def has_experts(self) -> bool:
        return self.moe is not None

    @property
    def rank_limit(self) -> RankLimit:
        return min(one.rank_limit for one in (self.mixer, self.feed_forward, self.moe) if one)

    def load(self, context: LoadContext, name: str) -> SandwichBlock:
        return SandwichBlock(
            context.norm(f"{name}.input_layernorm"),
            self.mixer.load(context, name),
            context.norm(f"{name}.post_attention_layernorm"),
            context.norm(f"{name}.pre_feedforward_layernorm"),
            self.feed_forward.load(context, name),
            context.norm(f"{name}.post_feedforward_layernorm"),
            _expert_branch(self.moe, context, name) if self.moe else None,
            self.layer_input.load(context, name) if self.layer_input else None,
            float(context.weights.exact(f"{name}.layer_scalar", 1)) if self.scaled else 1.0,
        )


def _expert_branch(spec: MoeSpec, context: LoadContext, name: str) -> ExpertBranch:
    moe, exact, size = spec.load(context, name), context.weights.exact, context.hidden_size
    scales = exact(f"{name}.router.per_expert_scale", spec.experts)
    router = replace(moe.router, gating=replace(moe.router.gating, scales=scales))
    return ExpertBranch(
        replace(moe, router=router),
        Norm(exact(f"{name}.router.scale", size) * size**-0.5, context.norm_eps),
        context.norm(f"{name}.pre_feedforward_layernorm_2"),
        context.norm(f"{name}.post_feedforward_layernorm_2"),
        context.norm(f"{name}.post_feedforward_layernorm_1"),
    )
