"""From what the user asked for to everything that a build needs, with no GPU and no weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import GpuInfo, shortage
from tgi_trtllm._model.context import context_length
from tgi_trtllm._model.model import Model, setting
from tgi_trtllm._options import flag_name
from tgi_trtllm._trt_engines.checkpoint import default_length
from tgi_trtllm._trt_engines.lora import ENGINE_ARCHITECTURES, LoraShapes, lora_arguments
from tgi_trtllm._trt_engines.recipe import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_STEP_TOKENS,
    DEFAULT_TOTAL_TOKENS,
    KV_CACHE_DTYPES,
    QUANTIZATIONS,
    Recipe,
)
from tgi_trtllm._trt_engines.weight_format import LEAST_CAPABILITY, weight_format

_CALIBRATION_DATASET = "cnn_dailymail"


@dataclass(frozen=True)
class BuildPlan:
    model: Model
    recipe: Recipe
    """With every default filled in."""
    notes: list[str]

    def arguments(self) -> dict[str, Any]:
        """For TensorRT-LLM's `LLM`, with a dict in the place of each configuration object."""
        recipe = self.recipe
        # NVIDIA's tuning guide: several profiles always, the GEMM plugin except for FP8.
        plugins: dict[str, Any] = {"multiple_profiles": True, "use_paged_context_fmha": True}
        if recipe.quantize != "fp8" and not _is_quantized(self.model):
            plugins["gemm_plugin"] = "auto"
        arguments: dict[str, Any] = {
            "dtype": recipe.dtype,
            "tensor_parallel_size": recipe.tensor_parallel_size,
            "pipeline_parallel_size": recipe.pipeline_parallel_size,
            "trust_remote_code": recipe.trust_remote_code,
            "build_config": {
                "max_batch_size": recipe.max_batch_size,
                "max_seq_len": recipe.max_total_tokens,
                "max_input_len": recipe.max_total_tokens,
                "max_num_tokens": recipe.max_batch_prefill_tokens,
                "plugin_config": plugins,
            },
            "quant_config": {
                "quant_algo": QUANTIZATIONS.get(recipe.quantize or ""),
                "kv_cache_quant_algo": KV_CACHE_DTYPES.get(recipe.kv_cache_dtype or ""),
            },
        }
        if recipe.calibration_dataset:
            arguments["calib_config"] = {"calib_dataset": recipe.calibration_dataset}
        if recipe.enable_prefill_logprobs:
            arguments["build_config"]["gather_context_logits"] = True
        if recipe.max_lora_rank:
            plugins["lora_plugin"] = "auto"
            # The builder also starts the engine, which then needs room for one adapter.
            lora = lora_arguments(recipe.max_lora_rank, 1)
            arguments["build_config"]["lora_config"] = lora.pop("lora_config")
            arguments |= lora
        return arguments

    def gpu_fault(self, gpus: list[GpuInfo]) -> str | None:
        """Why these GPUs cannot build it. TensorRT builds for the GPU that it runs on."""
        recipe = self.recipe
        if text := shortage(recipe.world_size, gpus):
            return text
        gpu = gpus[0]
        if others := [g for g in gpus[: recipe.world_size] if g.architecture != gpu.architecture]:
            return (
                f"One engine cannot span {gpu} and {others[0]}. Choose GPUs of one architecture "
                "with CUDA_VISIBLE_DEVICES."
            )
        if gpu.capability < LEAST_CAPABILITY:
            return f"TensorRT-LLM has no kernels for {gpu}. Serve with --backend embedded."
        if (weights := weight_format(self.model)) and (text := weights.gpu_fault(gpu)):
            return f"{text}. Build from the original checkpoint, or try --backend embedded."
        if "fp8" in (recipe.quantize, recipe.kv_cache_dtype) and gpu.capability < (8, 9):
            return f"FP8 needs compute capability 8.9, and this is {gpu}. Use --quantize awq."
        if recipe.quantize == "awq" and (10,) <= gpu.capability < (12,):
            return f"TensorRT-LLM builds no INT4 engine on {gpu}. Use --quantize fp8."
        return None


def make_plan(model: Model, asked: Recipe) -> BuildPlan:
    _check_parallelism(model, asked)
    if asked.max_lora_rank:
        _check_lora(model, asked)
    if asked.enable_prefill_logprobs and asked.pipeline_parallel_size > 1:
        raise UserError(
            "An engine with pipeline stages gives no prompt log probabilities. Leave out "
            "--enable-prefill-logprobs, or use --tensor-parallel-size."
        )
    notes: list[str] = []
    own = setting(model, "dtype", "torch_dtype")
    dtype = _choice("dtype", asked.dtype, ["bfloat16", "float16"])
    quantize = _choice("quantize", asked.quantize, list(QUANTIZATIONS))
    kv_cache_dtype = _choice("kv_cache_dtype", asked.kv_cache_dtype, list(KV_CACHE_DTYPES))
    _check_quantized_weights(model, quantize)
    calibrated = bool(quantize or kv_cache_dtype) and not _is_quantized(model)
    total = _total_tokens(model, asked, notes)
    step = asked.max_batch_prefill_tokens or DEFAULT_STEP_TOKENS
    batch = asked.max_batch_size or min(DEFAULT_BATCH_SIZE, step)
    if batch > step:
        raise UserError(
            f"--max-batch-size {batch} cannot be reached with {step} tokens in a step. Raise "
            "--max-batch-prefill-tokens."
        )
    if kv_cache_dtype and quantize != "fp8" and not _is_quantized(model):
        notes.append(
            "An FP8 cache without --quantize fp8 cannot be read in chunks: there is no prefix "
            f"reuse, and a prompt may have {min(step, total - 1)} tokens."
        )
    recipe = replace(
        asked,
        model_id=model.id if model.revision else str(model.folder.absolute()),
        revision=model.revision,
        dtype=dtype or ("bfloat16" if own == "bfloat16" else "float16"),
        quantize=quantize,
        kv_cache_dtype=kv_cache_dtype,
        calibration_dataset=_calibration_dataset(asked.calibration_dataset, calibrated),
        max_batch_size=batch,
        max_total_tokens=total,
        max_batch_prefill_tokens=step,
    )
    return BuildPlan(model, recipe, notes)


def _choice(field: str, value: str | None, choices: list[str]) -> str | None:
    if value and value not in choices:
        raise UserError(
            f"An engine cannot have {flag_name(field)} {value}. Use {' or '.join(choices)}."
        )
    return value


def _check_parallelism(model: Model, recipe: Recipe) -> None:
    heads = setting(model, "num_attention_heads", "n_head", "n_heads")
    if heads:
        kv_heads = setting(model, "num_key_value_heads") or heads
        # Key-value heads are either shared out or copied, so either number may be the multiple.
        sizes = [
            size
            for size in range(1, heads + 1)
            if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)
        ]
        if recipe.tensor_parallel_size not in sizes:
            raise UserError(
                f"{model.id} has {heads} attention heads and {kv_heads} key-value heads, which "
                f"cannot be shared among {recipe.tensor_parallel_size} GPUs. Choose "
                f"--tensor-parallel-size from {', '.join(map(str, sizes))}, or use "
                "--pipeline-parallel-size."
            )
    layers = setting(model, "num_hidden_layers", "n_layer", "n_layers")
    if not 1 <= recipe.pipeline_parallel_size <= (layers or recipe.pipeline_parallel_size):
        raise UserError(f"--pipeline-parallel-size must be from 1 to the model's {layers} layers.")


def _check_lora(model: Model, recipe: Recipe) -> None:
    if not any(name in ENGINE_ARCHITECTURES for name in model.config.get("architectures") or ()):
        raise UserError(
            f"Engines are built for LoRA adapters only for {', '.join(ENGINE_ARCHITECTURES)}. "
            f"Serve {model.id} with --backend embedded."
        )
    LoraShapes.of(model, recipe.tensor_parallel_size)


def _is_quantized(model: Model) -> bool:
    return weight_format(model) is not None


def _check_quantized_weights(model: Model, quantize: str | None) -> None:
    if (weights := weight_format(model)) is None:
        return
    if not weights.builder_reads:
        other = (
            "Serve it with --backend llmapi"
            if weights.llmapi_reads
            else "Try --backend embedded, which reads more formats"
        )
        raise UserError(
            f"{model.id} is quantized with {weights.name}, which TensorRT-LLM's builder cannot "
            f"read. {other}, or build from the original checkpoint with --quantize awq or fp8."
        )
    if quantize:
        raise UserError(f"{model.id} is quantized already. Leave out --quantize.")


def _total_tokens(model: Model, recipe: Recipe, notes: list[str]) -> int:
    context, asked = context_length(model.config), recipe.max_total_tokens
    if asked and context and asked > max(context, default_length(model) or 0):
        raise UserError(f"--max-total-tokens is {asked}, and {model.id} allows {context}.")
    if asked:
        return asked
    if context is None:
        raise UserError(f"{model.id} does not state its context length. Pass --max-total-tokens.")
    total = min(default_length(model) or context, DEFAULT_TOTAL_TOKENS)
    if context > total:
        notes.append(f"The model allows {context} tokens. Ask for them with --max-total-tokens.")
    return total


def _calibration_dataset(name: str | None, needed: bool) -> str | None:
    if name is None:
        return _CALIBRATION_DATASET if needed else None
    if not needed:
        raise UserError("Nothing is calibrated in this build. Leave out --calibration-dataset.")
    if Path(name).is_dir():
        return str(Path(name).absolute())
    if name != _CALIBRATION_DATASET:
        raise UserError(
            f"--calibration-dataset {name} is not a folder. Give one that holds a `train` split "
            "with a `text` column, such as a train.jsonl."
        )
    return name
