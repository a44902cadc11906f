"""Small random checkpoints, saved by transformers."""

import json
from importlib.metadata import version

SHAPE = {
    "vocab_size": 211,
    "pad_token_id": None,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    # Large enough that attention is sharp, so that a wrong key or position changes the output.
    "initializer_range": 0.15,
}
_TRAINED = {"original_max_position_embeddings": 64}
_WINDOWED = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
MIXED_WINDOWS = {
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_NOPE = {"no_rope_layer_interval": 2}

VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-biased": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3-rope": (
        "llama",
        {
            "rope_theta": 500.0,
            "rope_scaling": _TRAINED
            | {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            },
        },
    ),
    "llama-linear-rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 32}),
    "ministral": ("ministral", MIXED_WINDOWS | {"head_dim": 16}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2": ("qwen2", _WINDOWED),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3-moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3-moe-windowed": ("qwen3_moe", _EXPERTS | _WINDOWED | {"decoder_sparse_step": 2}),
    "qwen3-yarn": (
        "qwen3",
        {"head_dim": 32, "rope_scaling": _TRAINED | {"rope_type": "yarn", "factor": 16.0}},
    ),
    "smollm3": ("smollm3", _NOPE | {"attention_bias": True, "mlp_bias": True}),
    "smollm3-windowed": ("smollm3", _NOPE | {"use_sliding_window": True, "sliding_window": 20}),
}

_GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,
}
_GEMMA = {"head_dim": 32, "sliding_window": 20, "final_logit_softcapping": 6.0}
_MLA = {
    "num_key_value_heads": 6,
    "q_lora_rank": 24,
    "kv_lora_rank": 40,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_YARN = _TRAINED | {"rope_type": "yarn", "factor": 16.0}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_GEMMA_4 = _GEMMA | {"global_head_dim": 48, "num_global_key_value_heads": 1}

BEYOND_LLAMA = {
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("granitemoe", _GRANITE | {"num_local_experts": 5}),
    "gpt-oss": (
        "gpt_oss",
        MIXED_WINDOWS
        | {"num_local_experts": 6, "intermediate_size": 64, "head_dim": 16}
        # Large enough for the SwiGLU's clamps to matter.
        | {"initializer_range": 0.3, "rope_scaling": _YARN | {"truncate": False}},
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | MIXED_WINDOWS
        | {"query_pre_attn_scalar": 20, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        _MLA
        | {"first_k_dense_replace": 1, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "attention_bias": True},
    ),
}
if not version("transformers").startswith("4."):
    BEYOND_LLAMA |= {
        "gemma4-moe": (
            "gemma4_text",
            _GEMMA_4
            | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
            | {"num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 32},
        ),
        "gemma4-e": (
            "gemma4_text",
            _GEMMA_4
            | {"num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
            | {
                "layer_types": [
                    *MIXED_WINDOWS["layer_types"],
                    "sliding_attention",
                    "full_attention",
                ]
            }
            | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 211},
        ),
        "glm-4.7-flash": (
            "glm4_moe_lite",
            _MLA | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
        ),
        "ministral3": (
            "ministral3",
            {"head_dim": 16}
            | {"rope_parameters": _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.5}},
        ),
        "qwen3.5": ("qwen3_5_text", _DELTA_NET | {"attention_bias": True}),
        "qwen3.5-moe": (
            "qwen3_5_moe_text",
            _DELTA_NET | _EXPERTS | {"shared_expert_intermediate_size": 32},
        ),
    }
VARIANTS |= BEYOND_LLAMA


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept))


def random_model(variant, **overrides):
    import copy

    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    family, settings = VARIANTS[variant]
    config = AutoConfig.for_model(family, **copy.deepcopy(SHAPE | settings | overrides))
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    # Gains start at one and biases at zero, where leaving them out would go unnoticed.
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 or name.endswith("bias"):
            tensor.add_(0.2 * torch.randn_like(tensor))
        # Most heads would forget within a token, and hide a wrong state.
        if name.endswith("A_log"):
            tensor.uniform_(-5, 0)
    return model


def save_random(folder, variant, **overrides):
    """Returns the transformers model, as a reference."""
    model = random_model(variant, **overrides)
    model.save_pretrained(folder)
    return model
