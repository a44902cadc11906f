"""Small random checkpoints with experts, or of families that run through transformers."""

import copy
from importlib.metadata import version

import torch

from tests.embedded.checkpoints import SHAPE

_NO_SPECIAL_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MIXED = {"sliding_window": 24, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
GROUPED_EXPERTS = _EXPERTS | {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "head_dim": 16,
}
"""Settings of a `glm4_moe`."""

OTHERS = {
    "gemma2": _MIXED
    | {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": _MIXED | {"head_dim": 32},
    "phi": {"partial_rotary_factor": 0.5},
    "phi3": {"sliding_window": 20},
    "mixtral": {"num_local_experts": 4, "sliding_window": 20},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.1, "embedding_multiplier": 3.0},
    "deepseek_v3": _EXPERTS
    | {
        "num_key_value_heads": 6,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 24,
        "v_head_dim": 16,
    },
}
# In transformers 4 its layers bypass the attention interface, so it is refused there.
if not version("transformers").startswith("4."):
    OTHERS["olmoe"] = {"num_experts": 4, "num_experts_per_tok": 2}


def small_config(family, **overrides):
    from transformers import AutoConfig

    settings = SHAPE | _NO_SPECIAL_TOKENS | OTHERS.get(family, {}) | overrides
    return AutoConfig.for_model(family, **copy.deepcopy(settings))


def save_other(folder, family, varied=False, **overrides):
    """Returns the transformers model, with its own attention, as a reference. If `varied`, its
    norms and biases are random too."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = small_config(family, **overrides)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for tensor in model.eval().requires_grad_(False).state_dict().values():
        if varied and tensor.dim() == 1:
            tensor += torch.rand_like(tensor) / 4
    model.save_pretrained(folder)
    return model
