"""What the user may ask of a backend. A backend refuses an option that it cannot honour."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

BackendName = Literal["executor", "llmapi", "embedded", "synthetic"]


@dataclass(frozen=True)
class BackendOptions:
    """None always means "the backend chooses"."""

    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_size: int | None = None
    max_batch_prefill_tokens: int | None = None
    """Tokens that one step may process."""
    max_batch_total_tokens: int | None = None
    """The size of the KV cache, in tokens."""
    cuda_memory_fraction: float | None = None
    """The share of the GPU's memory that the backend may fill."""
    prefix_caching: bool = True
    cuda_graphs: bool = True
    num_shard: int | None = None
    """Tensor parallelism."""

    device: str | None = None
    """For the embedded engine: "cpu", "cuda" or "cuda:N"."""
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    random_weights: bool = False
    trust_remote_code: bool = False

    speculate: int = 0
    """Draft tokens for each step: n-grams, unless there is a draft model."""
    draft_model: Path | None = None
    """The folder of an EAGLE-3 checkpoint, already downloaded."""

    llmapi_options: Path | None = None
    """A YAML or JSON file of further arguments for TensorRT-LLM's `LLM`."""
    synthetic_step_seconds: float = 0.0
