"""Small random checkpoints, saved by transformers."""

import json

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
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def save_random(folder, variant, **overrides):
    """Returns the transformers model, as a reference."""
    model = random_model(variant, **overrides)
    model.save_pretrained(folder)
    return model
