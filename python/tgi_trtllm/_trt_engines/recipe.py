"""The options of `build-engine`, which a manifest records and an error message repeats."""

import shlex
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

from tgi_trtllm._options import RUNTIME_FLAGS, BackendOptions, Flag, ModelOptions, flag_name
from tgi_trtllm._options.flag import SIZES

QUANTIZATIONS = {"fp8": "FP8", "awq": "W4A16_AWQ"}
KV_CACHE_DTYPES = {"fp8": "FP8"}
"""From our names to those of TensorRT-LLM's `QuantAlgo`."""

DEFAULT_BATCH_SIZE = 256
DEFAULT_STEP_TOKENS = 8192
DEFAULT_TOTAL_TOKENS = 32768
"""The cache must hold one whole sequence, and 128k tokens of an 8B model take 16 GB."""

_PRECISION, _GPUS = "Precision", "GPUs"


def _as_for_serve(name: str, **changes: Any) -> Flag:
    """Without its other variables, which are SageMaker's and TGI's for a server."""
    return replace(RUNTIME_FLAGS[name], other_variables=(), **changes)


@dataclass(frozen=True)
class Recipe:
    """None means the default for the model. The fields are part of a cached engine's key."""

    model_id: Annotated[str, _as_for_serve("model_id", help="A checkpoint: a Hub id or a folder.")]
    revision: Annotated[str | None, _as_for_serve("revision")] = None
    tokenizer_name: Annotated[
        str | None,
        _as_for_serve("tokenizer_name", help="A Hub id or a folder. The engine gets a copy."),
    ] = None
    dtype: Annotated[
        str | None,
        _as_for_serve(
            "dtype",
            help="`bfloat16` or `float16`.",
            section=_PRECISION,
            metavar="NAME",
            default_text="the model's; `float16` for a float32 model",
        ),
    ] = None
    quantize: Annotated[
        str | None,
        _as_for_serve(
            "quantize",
            help="`fp8` needs compute capability 8.9. `awq` is INT4, and is not built on compute "
            "capability 10 or 11.",
            section=_PRECISION,
        ),
    ] = None
    kv_cache_dtype: Annotated[
        str | None,
        _as_for_serve(
            "kv_cache_dtype",
            help="`fp8` halves the KV cache. Use it with `--quantize fp8`, or the engine loses "
            "chunked prefill and prefix caching.",
            section=_PRECISION,
        ),
    ] = None
    calibration_dataset: Annotated[
        str | None,
        Flag(
            "Texts to calibrate quantization on: a folder with a `train.jsonl` whose rows have "
            "`text`.",
            _PRECISION,
            metavar="FOLDER",
            default_text="`cnn_dailymail`, downloaded",
        ),
    ] = None
    tensor_parallel_size: Annotated[
        int,
        Flag(
            "GPUs that share each layer. It must divide the attention heads.",
            _GPUS,
            aliases=["--num-shard"],
            other_variables=["NUM_SHARD"],
        ),
    ] = 1
    pipeline_parallel_size: Annotated[int, Flag("Stages of layers.", _GPUS)] = 1
    max_batch_size: Annotated[
        int | None, _as_for_serve("max_batch_size", default_text=str(DEFAULT_BATCH_SIZE))
    ] = None
    max_total_tokens: Annotated[
        int | None,
        _as_for_serve(
            "max_total_tokens", default_text=f"the model's context, up to {DEFAULT_TOTAL_TOKENS}"
        ),
    ] = None
    max_batch_prefill_tokens: Annotated[
        int | None, _as_for_serve("max_batch_prefill_tokens", default_text=str(DEFAULT_STEP_TOKENS))
    ] = None
    max_lora_rank: Annotated[
        int | None,
        _as_for_serve(
            "max_lora_rank",
            help="Build for LoRA adapters of up to this rank.",
            default_text="no adapters",
        ),
    ] = None
    enable_prefill_logprobs: Annotated[
        bool,
        Flag(
            "Build for prompt log probabilities. The engine then has no prefix caching, and keeps "
            "logits for every token of a step.",
            SIZES,
            reads_variable=False,
        ),
    ] = False
    trust_remote_code: Annotated[bool, _as_for_serve("trust_remote_code")] = False

    @staticmethod
    def of(model: ModelOptions, options: BackendOptions) -> "Recipe":
        return Recipe(
            model_id=model.model_id,
            revision=model.revision,
            tokenizer_name=model.tokenizer_name,
            dtype=options.dtype,
            quantize=options.quantize,
            kv_cache_dtype=options.kv_cache_dtype,
            tensor_parallel_size=options.num_shard or 1,
            max_batch_size=options.max_batch_size,
            max_total_tokens=options.max_total_tokens,
            max_batch_prefill_tokens=options.max_batch_prefill_tokens,
            max_lora_rank=options.max_lora_rank,
            trust_remote_code=options.trust_remote_code,
        )

    @property
    def world_size(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def command(self, output: Path) -> str:
        words = ["tgi-trtllm", "build-engine"]
        for field in fields(self):
            value = getattr(self, field.name)
            if value != field.default:
                words.append(flag_name(field.name))
                if value is not True:
                    words.append(str(value))
        return shlex.join([*words, "--output", str(output)])
