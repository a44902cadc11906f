"""The options of `build-engine`, which a manifest records and an error message repeats."""

import shlex
from dataclasses import dataclass, fields
from pathlib import Path

from tgi_trtllm._options import BackendOptions, ModelOptions, flag_name

QUANTIZATIONS = {"fp8": "FP8", "awq": "W4A16_AWQ"}
KV_CACHE_DTYPES = {"fp8": "FP8"}
"""From our names to those of TensorRT-LLM's `QuantAlgo`."""


@dataclass(frozen=True)
class Recipe:
    """Each field is named as its flag. None means the default for the model."""

    model_id: str
    revision: str | None = None
    tokenizer_name: str | None = None
    dtype: str | None = None
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    calibration_dataset: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    max_batch_size: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    trust_remote_code: bool = False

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
