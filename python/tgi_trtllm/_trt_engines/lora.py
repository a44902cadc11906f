"""What TensorRT-LLM calls the modules that a LoRA adapter changes, and which models have them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.model import Model, setting


class LoraModule(NamedTuple):
    name: str
    id: int
    """For the Executor."""
    path: str
    """In a layer of the checkpoint."""


LORA_MODULES = (
    LoraModule("attn_q", 1, "self_attn.q_proj"),
    LoraModule("attn_k", 2, "self_attn.k_proj"),
    LoraModule("attn_v", 3, "self_attn.v_proj"),
    LoraModule("attn_dense", 4, "self_attn.o_proj"),
    # The library's "gate" is transformers' up projection.
    LoraModule("mlp_h_to_4h", 5, "mlp.gate_proj"),
    LoraModule("mlp_4h_to_h", 6, "mlp.down_proj"),
    LoraModule("mlp_gate", 7, "mlp.up_proj"),
)
LORA_MODULE_NAMES = [module.name for module in LORA_MODULES]
ENGINE_ARCHITECTURES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
)


@dataclass(frozen=True)
class LoraShapes:
    layers: int
    sizes: dict[LoraModule, tuple[int, int]]
    """Outputs and inputs."""

    @staticmethod
    def of(model: Model, ranks: int) -> "LoraShapes":
        """`model.config` is a checkpoint's, or an engine's `pretrained_config`."""

        def need(name: str) -> int:
            if not isinstance(value := setting(model, name), int) or value < 1:
                raise UserError(f"Adapters need {name} in the config.json of {model.id}. Add it.")
            return value

        hidden, inner, heads = map(
            need, ("hidden_size", "intermediate_size", "num_attention_heads")
        )
        kv_heads = setting(model, "num_key_value_heads") or heads
        if kv_heads % ranks:
            raise UserError(
                f"TensorRT-LLM cannot split an adapter's {kv_heads} key-value heads among {ranks} "
                "GPUs. Use a number that divides them, or --backend embedded."
            )
        head = setting(model, "head_dim", "head_size") or hidden // heads
        queries, keys = (heads * head, hidden), (kv_heads * head, hidden)
        widens = (inner, hidden)
        sizes = (queries, keys, keys, queries[::-1], widens, widens[::-1], widens)
        return LoraShapes(need("num_hidden_layers"), dict(zip(LORA_MODULES, sizes, strict=True)))


def lora_arguments(max_rank: int, max_loras: int) -> dict[str, Any]:
    """Two arguments of `LLM`, with a dict in the place of each configuration object."""
    return {
        "lora_config": {
            "max_lora_rank": max_rank,
            "lora_target_modules": LORA_MODULE_NAMES,
            "max_loras": max_loras,
            # An adapter whose requests have ended is not let go of at once.
            "max_cpu_loras": 2 * max_loras,
        },
        # By default the caches must have room for an adapter of rank 64.
        "peft_cache_config": {
            "max_adapter_size": max_rank,
            "optimal_adapter_size": min(max_rank, 8),
        },
    }
