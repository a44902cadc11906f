"""What to run and how, checked once for the commands and for the Python API."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_args

from tgi_trtllm._errors import UserError
from tgi_trtllm._options.backend import BackendName, BackendOptions
from tgi_trtllm._options.model import ModelOptions

BACKENDS = ("auto", *get_args(BackendName))
DTYPES = ("float32", "float16", "bfloat16")
LARGEST_COUNT = 2**31 - 1

_COUNTS = (
    "max_input_tokens",
    "max_total_tokens",
    "max_batch_size",
    "max_batch_prefill_tokens",
    "max_batch_total_tokens",
    "num_shard",
)
_BACKEND_FIELDS = [field for field in fields(BackendOptions) if field.name != "draft_model"]
BACKEND_FLAGS = (*(field.name for field in _BACKEND_FIELDS), "draft_model_id")
"""What a backend must list in order to be given it. The other flags are the router's."""
_PATHS = ("tokenizer_config_path", "llmapi_options")
# What TGI and vLLM call the same values.
_SYNONYMS: dict[str, dict[str, str | None]] = {
    "dtype": {"auto": None, "half": "float16", "fp16": "float16", "bf16": "bfloat16"},
    "kv_cache_dtype": {"auto": None, "fp8_e4m3fn": "fp8", "fp8_e4m3": "fp8"},
}


@dataclass(frozen=True)
class RuntimeOptions:
    model: ModelOptions
    backend: BackendName | Literal["auto"]
    backend_options: BackendOptions

    @classmethod
    def of(cls, model_id: str, **keywords: Any) -> "RuntimeOptions":
        """Takes `backend` and the fields of `ModelOptions` and `BackendOptions`, side by side."""
        given = {name: _normal(name, v) for name, v in keywords.items() if v is not None}
        backend = given.pop("backend", "auto")
        model = {f.name: given.pop(f.name) for f in fields(ModelOptions) if f.name in given}
        return cls(ModelOptions(str(model_id), **model), backend, BackendOptions(**given))

    def backend_flags_set(self) -> list[str]:
        """Those of `BACKEND_FLAGS` that differ from their defaults."""
        values = vars(self.backend_options)
        names = [f.name for f in _BACKEND_FIELDS if values[f.name] not in (f.default, "")]
        return [*names, "draft_model_id"] if self.model.draft_model_id else names

    def __post_init__(self) -> None:
        options = self.backend_options
        if not self.model.model_id.strip():
            raise UserError("--model-id is empty. Give a Hub id or a folder.")
        _require_one_of("backend", self.backend, BACKENDS)
        if options.dtype is not None:
            _require_one_of("dtype", options.dtype, DTYPES)
        for name in _COUNTS:
            if (count := getattr(options, name)) is not None:
                _require_count(name, count, least=1)
        _require_count("speculate", options.speculate, least=0)
        inputs, total = options.max_input_tokens, options.max_total_tokens
        if total is not None and total <= (inputs or 1):
            raise UserError(
                f"--max-total-tokens ({total}) must be more than --max-input-tokens "
                f"({inputs or 'at least 1'}), to leave room for an answer."
            )
        if options.cuda_memory_fraction is not None and not 0 < options.cuda_memory_fraction <= 1:
            raise UserError("--cuda-memory-fraction must be more than 0 and at most 1.")
        if not 0 <= options.synthetic_step_seconds < math.inf:
            raise UserError("--synthetic-step-seconds must be 0 or more.")
        if self.model.draft_model_id and not options.speculate:
            raise UserError("--draft-model-id needs --speculate, such as --speculate 3.")


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def _normal(name: str, value: Any) -> Any:
    if name in _PATHS:
        return Path(value).expanduser()
    if name in _SYNONYMS:
        return _SYNONYMS[name].get(value, value)
    return str(value) if isinstance(value, Path) and name != "draft_model" else value


def _require_one_of(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise UserError(f"{flag_name(name)} must be one of {', '.join(choices)}, not {value!r}.")


def _require_count(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or not least <= value <= LARGEST_COUNT:
        raise UserError(
            f"{flag_name(name)} must be a whole number from {least} to {LARGEST_COUNT:,}, "
            f"not {value!r}."
        )
