"""The shapes of popular models, each in the format in which it is published."""

from typing import Any

from benchmarks.h100.model import CONFIG as _LLAMA_8B

_BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "vocab_size": 201_088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "quantization_config": {"quant_method": "mxfp4"},
}
_QWEN3_5 = _BLOCK_FP8 | {
    "vocab_size": 248_320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 1,
    "max_position_embeddings": 262_144,
}

SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b-awq": _LLAMA_8B
    | {
        "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
        "torch_dtype": "float16",
    },
    "llama-8b-nvfp4": _LLAMA_8B
    | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}},
    "gpt-oss-20b": _GPT_OSS | {"num_hidden_layers": 24, "num_local_experts": 32},
    "gpt-oss-120b": _GPT_OSS | {"num_hidden_layers": 36, "num_local_experts": 128},
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
    },
    "qwen3.5-35b-a3b-fp8": _QWEN3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
    },
    "qwen3.5-27b-fp8": _QWEN3_5
    | {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "gemma4-26b-a4b": {
        "model_type": "gemma4_text",
        "vocab_size": 262_144,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "moe_intermediate_size": 704,
        "num_experts": 128,
        "top_k_experts": 8,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262_144,
    },
    "glm-4.7-flash": {
        "model_type": "glm4_moe_lite",
        "vocab_size": 154_880,
        "hidden_size": 2048,
        "intermediate_size": 10_240,
        "moe_intermediate_size": 1536,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 47,
        "first_k_dense_replace": 1,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "max_position_embeddings": 202_752,
    },
}
"""What they leave out is transformers' default, or does not change the work of a step."""


def experts_of(name: str) -> tuple[int, int] | None:
    """Those of a layer, and those that a token chooses."""
    shape = SHAPES[name]
    for key in "num_experts", "num_local_experts", "n_routed_experts":
        if key in shape:
            return shape[key], shape.get("top_k_experts") or shape["num_experts_per_tok"]
    return None


def config_of(name: str) -> dict[str, Any]:
    shape = SHAPES[name]
    return {"eos_token_id": shape["vocab_size"] - 1, "torch_dtype": "bfloat16"} | shape
