"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts with a sigmoid router."""

from tgi_trtllm._embedded.layers.mla import MlaSpec
from tgi_trtllm._embedded.layers.mlp import MlpSpec
from tgi_trtllm._embedded.layers.moe import SigmoidRouting
from tgi_trtllm._embedded.layers.rope import yarn_mscale
from tgi_trtllm._embedded.models.config_reader import ConfigReader, NotNative
from tgi_trtllm._embedded.models.decoder import BlockSpec, DecoderSpec


def deepseek_v3(config: ConfigReader) -> DecoderSpec:
    dense_layers = config.get("first_k_dense_replace")
    return _decoder(config, [layer >= dense_layers for layer in range(config.layers)])


def glm4_moe_lite(config: ConfigReader) -> DecoderSpec:
    return _decoder(config, [kind == "sparse" for kind in config.per_layer("mlp_layer_types")])


def _decoder(config: ConfigReader, sparse: list[bool]) -> DecoderSpec:
    groups, scale = config.size("n_group"), config.factor("routed_scaling_factor")
    shared_size = config.get("n_shared_experts") * config.size("moe_intermediate_size")
    config.get("num_local_experts")  # Another name for `n_routed_experts`.
    moe = config.moe(
        *("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"),
        renormalize=config.flag("norm_topk_prob"),
        sigmoid=SigmoidRouting(groups, config.size("topk_group"), scale),
        shared=MlpSpec(shared_size, module="mlp.shared_experts") if shared_size else None,
    )
    if moe.experts % groups or moe.experts < 2 * groups:
        raise NotNative(f"its {moe.experts} experts do not fill {groups} groups")
    attention, mlp = _attention(config), config.mlp()
    return config.decoder([BlockSpec(attention, moe if one else mlp) for one in sparse])


def _attention(config: ConfigReader) -> MlaSpec:
    heads = config.size("num_attention_heads")
    unrotated, rotated = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    config.require("num_key_value_heads", heads)
    config.require("head_dim", rotated, None)
    config.require("qk_head_dim", unrotated + rotated, None)
    rope, scale = config.rope(rotated), (unrotated + rotated) ** -0.5
    if config.rope_setting("rope_type") != "default":
        strength = config.rope_setting("mscale_all_dim") or 0
        scale *= yarn_mscale(config.rope_setting("factor") or 1, strength) ** 2
    return MlaSpec(
        heads=heads,
        query_rank=config.get("q_lora_rank"),
        latent_dim=config.size("kv_lora_rank"),
        unrotated_dim=unrotated,
        rotated_dim=rotated,
        value_dim=config.size("v_head_dim"),
        rope=rope,
        interleaved=config.flag("rope_interleave"),
        scale=scale,
        bias=config.flag("attention_bias"),
    )
