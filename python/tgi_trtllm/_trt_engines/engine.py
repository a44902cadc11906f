"""An engine folder, read without TensorRT-LLM."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json
from tgi_trtllm._trt_engines.lora import LORA_MODULE_NAMES
from tgi_trtllm._trt_engines.manifest import Manifest
from tgi_trtllm._trt_engines.windows import Windows, engine_windows

NO_SPECULATION = 1
_MOST_RANKS = 4096
_RECURRENT = ("MambaForCausalLM", "RecurrentGemmaForCausalLM")


@dataclass(frozen=True)
class TrtEngine:
    folder: Path
    version: str
    """The TensorRT-LLM release that built it."""
    architecture: str
    dtype: str
    logits_dtype: str
    vocab_size: int
    attention_windows: Windows | None
    """None if the model may have some, and nothing records them."""
    quantization: str | None
    kv_cache_quantization: str | None
    tensor_parallel: int
    pipeline_parallel: int
    world_size: int
    gpus_per_node: int

    max_batch_size: int
    max_total_tokens: int
    max_input_tokens: int
    """The longest prompt that the Executor takes, which is seldom `max_input_len`."""
    max_num_tokens: int
    """Tokens in one step."""
    max_beam_width: int
    max_draft_tokens: int
    speculative_mode: int
    tokens_per_block: int
    max_lora_rank: int
    """0 unless it was built for adapters on every linear layer."""

    in_flight_batching: bool
    paged_context: bool
    """Whether a prompt can be read in chunks."""
    block_reuse: bool
    gather_context_logits: bool
    managed_weights: bool
    manifest: Manifest | None

    @property
    def rank_files(self) -> list[Path]:
        endings = [".engine", "_managed_weights.safetensors"][: 1 + self.managed_weights]
        ranks = range(self.world_size)
        return [self.folder / f"rank{rank}{ending}" for rank in ranks for ending in endings]

    @staticmethod
    def read(folder: Path) -> "TrtEngine":
        """Also reads the engines of older releases, so that they can be refused by version."""
        path = folder / "config.json"
        config = read_json(path)
        manifest = Manifest.read(folder)
        try:
            return _parse(folder, config, manifest)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} is not the configuration of a TensorRT-LLM engine "
                f"({type(error).__name__}: {error}). Copy the engine's folder again, or build one "
                "with `tgi-trtllm build-engine`."
            ) from None


def _parse(folder: Path, config: dict[str, Any], manifest: Manifest | None) -> TrtEngine:
    if "builder_config" in config:
        config = _from_unversioned(config)
    model, build = config["pretrained_config"], config["build_config"]
    mapping, plugins = model.get("mapping") or {}, build.get("plugin_config") or {}
    quantization = model.get("quantization") or {}
    tp, pp, cp = (int(mapping.get(key, 1)) for key in ("tp_size", "pp_size", "cp_size"))
    if min(tp, pp, cp) < 1 or tp * pp * cp > _MOST_RANKS:
        raise ValueError(f"its mapping has {tp} x {pp} x {cp} ranks")

    sequence = int(build.get("max_seq_len") or build["max_input_len"] + build["max_output_len"])
    step = int(build.get("max_num_tokens") or sequence)
    draft = int(build.get("max_draft_len") or 0)
    # The Executor keeps room for the draft tokens by shortening the answer.
    total = sequence - draft
    recurrent = model["architecture"] in _RECURRENT
    packed = bool(plugins.get("remove_input_padding"))
    paged_context = bool(plugins.get("use_paged_context_fmha")) and not recurrent
    if paged_context:
        prompt = sequence
    elif plugins.get("context_fmha") and packed:
        prompt = step
    else:
        prompt = int(build["max_input_len"])
    gather_context_logits = bool(build.get("gather_context_logits"))
    lora = build.get("lora_config") or {}
    adapted = lora.get("lora_target_modules") or () if plugins.get("lora_plugin") else ()
    takes_adapters = all(name in adapted for name in LORA_MODULE_NAMES)
    windows = manifest.attention_windows if manifest else None

    return TrtEngine(
        folder=folder,
        version=str(config["version"]),
        architecture=str(model["architecture"]),
        dtype=str(model["dtype"]),
        logits_dtype=str(model.get("logits_dtype") or "float32"),
        vocab_size=int(model["vocab_size"]),
        attention_windows=engine_windows(model) if windows is None else windows,
        quantization=quantization.get("quant_algo"),
        kv_cache_quantization=quantization.get("kv_cache_quant_algo"),
        tensor_parallel=tp,
        pipeline_parallel=pp,
        world_size=tp * pp * cp,
        gpus_per_node=int(mapping.get("gpus_per_node") or 8),
        max_batch_size=int(build["max_batch_size"]),
        max_total_tokens=total,
        max_input_tokens=min(prompt, total - 1),
        max_num_tokens=step,
        max_beam_width=int(build.get("max_beam_width") or 1),
        max_draft_tokens=draft,
        speculative_mode=int(build.get("speculative_decoding_mode") or NO_SPECULATION),
        tokens_per_block=int(plugins.get("tokens_per_block") or 32),
        max_lora_rank=int(lora["max_lora_rank"]) if takes_adapters else 0,
        in_flight_batching=packed
        and bool(plugins.get("paged_state" if recurrent else "paged_kv_cache")),
        paged_context=paged_context,
        block_reuse=paged_context and not gather_context_logits,
        gather_context_logits=gather_context_logits,
        managed_weights=bool(plugins.get("manage_weights")),
        manifest=manifest,
    )


def _from_unversioned(config: dict[str, Any]) -> dict[str, Any]:
    """The earliest releases wrote one flat section, and no version."""
    flat = config["builder_config"]
    return {
        "version": "unknown (it predates versioned engines)",
        "pretrained_config": {
            "architecture": flat["name"],
            "dtype": flat["precision"],
            "vocab_size": flat["vocab_size"],
            "mapping": {
                "tp_size": flat.get("tensor_parallel", 1),
                "pp_size": flat.get("pipeline_parallel", 1),
            },
        },
        "build_config": {**flat, "plugin_config": config.get("plugin_config")},
    }
