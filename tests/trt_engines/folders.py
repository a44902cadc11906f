"""Engine folders for the stand-in Executor: a real `config.json`, and rank files that each name
the checkpoint to draw tokens from."""

import json
from pathlib import Path

from tgi_trtllm._trt_engines.lora import LORA_MODULE_NAMES
from tgi_trtllm._trt_engines.release import PINNED_VERSION

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
WITH_LORA = {
    "plugin_config": {"lora_plugin": "auto"},
    "lora_config": {"max_lora_rank": 8, "lora_target_modules": LORA_MODULE_NAMES},
}


def write_engine(
    folder,
    checkpoint,
    *,
    tp_size=1,
    pp_size=1,
    version=PINNED_VERSION,
    dtype="bfloat16",
    quantization=None,
    plugin_config=None,
    **build_config,
):
    """The defaults are those of `trtllm-build`."""
    model = json.loads(Path(checkpoint, "config.json").read_bytes())
    context = model.get("max_position_embeddings") or model.get("n_positions", 2048)
    config = {
        "version": version,
        "pretrained_config": {
            "architecture": model["architectures"][0],
            "dtype": dtype,
            # Model Optimizer sets it.
            "logits_dtype": "float16" if any((quantization or {}).values()) else "float32",
            "vocab_size": model["vocab_size"],
            **{name: model.get(name) for name in SIZES},
            "head_size": model.get("head_dim"),
            "max_position_embeddings": context,
            "mapping": {
                "world_size": tp_size * pp_size,
                "gpus_per_node": 8,
                "tp_size": tp_size,
                "pp_size": pp_size,
                "cp_size": 1,
            },
            "quantization": {
                "quant_algo": None,
                "kv_cache_quant_algo": None,
                **(quantization or {}),
            },
        },
        "build_config": {
            "max_input_len": min(1024, context),
            "max_seq_len": context,
            "max_batch_size": 2048,
            "max_beam_width": 1,
            "max_num_tokens": 8192,
            "max_draft_len": 0,
            "speculative_decoding_mode": 1,
            "kv_cache_type": "paged",
            "gather_context_logits": False,
            "plugin_config": {
                "context_fmha": True,
                "paged_kv_cache": True,
                "remove_input_padding": True,
                "tokens_per_block": 32,
                "use_paged_context_fmha": True,
                "manage_weights": False,
                **(plugin_config or {}),
            },
            **build_config,
        },
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=4))
    for rank in range(tp_size * pp_size):
        (folder / f"rank{rank}.engine").write_text(str(Path(checkpoint).absolute()))
    return folder
