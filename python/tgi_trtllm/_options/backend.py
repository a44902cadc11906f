"""What the user may ask of a backend. Each backend lists the flags that it supports."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypedDict

from tgi_trtllm._errors import UserError
from tgi_trtllm._options.flag import ADAPTERS, BACKEND, IMAGES, MODEL, SIZES, Flag

BackendName = Literal["executor", "llmapi", "embedded", "synthetic"]
DEFAULT_LORA_RANK = 16
OPTIONAL_LORA_TARGETS = ("experts", "embed_tokens")
"""Modules whose room for adapters costs memory or time, even if none changes them."""


def _parse_graph_sizes(sizes: str) -> bool:
    """TGI takes the batch sizes to capture. Here the backend chooses them."""
    try:
        return max(int(size) for size in sizes.split(",")) > 0
    except ValueError:
        raise UserError(f"--cuda-graphs takes 0, or sizes such as 1,2,4, not {sizes!r}.") from None


@dataclass(frozen=True)
class BackendOptions:
    """None always means "the backend chooses"."""

    max_input_tokens: Annotated[
        int | None,
        Flag(
            "The longest prompt.",
            SIZES,
            aliases=["--max-input-length"],
            other_variables=["MAX_INPUT_LENGTH"],
        ),
    ] = None
    max_total_tokens: Annotated[
        int | None,
        Flag("The longest prompt and answer together.", SIZES, vllm_keyword="max_model_len"),
    ] = None
    max_batch_size: Annotated[
        int | None, Flag("Sequences in one step.", SIZES, vllm_keyword="max_num_seqs")
    ] = None
    max_batch_prefill_tokens: Annotated[
        int | None,
        Flag(
            "Tokens in one step. A longer prompt gets chunked prefill.",
            SIZES,
            vllm_keyword="max_num_batched_tokens",
        ),
    ] = None
    max_batch_total_tokens: Annotated[
        int | None, Flag("The size of the KV cache, in tokens.", SIZES)
    ] = None
    cuda_memory_fraction: Annotated[
        float | None,
        Flag(
            "The share of the GPU's memory to fill.",
            SIZES,
            maximum=1,
            vllm_keyword="gpu_memory_utilization",
        ),
    ] = None
    host_cache_gib: Annotated[
        float,
        Flag(
            "Host memory for prefixes that have left the GPU's cache, in GiB.",
            SIZES,
            minimum=0,
            vllm_keyword="kv_offloading_size",
        ),
    ] = 0.0

    trust_remote_code: Annotated[
        bool,
        Flag(
            "Allow the model's own Python code and pickled weights.",
            MODEL,
            other_variables=["HF_MODEL_TRUST_REMOTE_CODE"],
        ),
    ] = False
    random_weights: Annotated[
        bool,
        Flag("Run the architecture in `config.json` without its weights, to measure speed.", MODEL),
    ] = False
    language_model_only: Annotated[
        bool, Flag("Serve text only, and leave the vision tower's memory to the KV cache.", MODEL)
    ] = False
    mm_processor_kwargs: Annotated[
        str | None,
        Flag(
            'Settings of the model\'s image processor, such as `{"max_pixels": 1048576}`.',
            IMAGES,
            "JSON",
        ),
    ] = None

    device: Annotated[
        str | None,
        Flag("`cpu`, `cuda` or `cuda:N`.", BACKEND, "NAME", default_text="a GPU if there is one"),
    ] = None
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        Flag(
            "The type of weights and activations.",
            BACKEND,
            default_text="the backend's",
            synonyms={"auto": None, "float": "float32", "bf16": "bfloat16"}
            | dict.fromkeys(("half", "fp16"), "float16"),
        ),
    ] = None
    quantize: Annotated[
        str | None,
        Flag(
            "Quantize the weights, such as to `fp8`, or to `fp8-weight-only` on `embedded`.",
            BACKEND,
            metavar="NAME",
            other_variables=["HF_MODEL_QUANTIZE"],
            vllm_keyword="quantization",
        ),
    ] = None
    kv_cache_dtype: Annotated[
        str | None,
        Flag(
            "`fp8` halves the KV cache.",
            BACKEND,
            metavar="NAME",
            default_text="as `--dtype`",
            synonyms={"auto": None, "fp8_e4m3fn": "fp8", "fp8_e4m3": "fp8"},
        ),
    ] = None
    num_shard: Annotated[
        int | None,
        Flag(
            "Ranks for tensor parallelism, each with a GPU of its own.",
            BACKEND,
            default_text="1, or the engine's",
            aliases=["-tp"],
            other_variables=["SM_NUM_GPUS"],
            vllm_keyword="tensor_parallel_size",
        ),
    ] = None
    prefix_caching: Annotated[
        bool,
        Flag(
            "Reuse the KV cache of shared prefixes.", BACKEND, vllm_keyword="enable_prefix_caching"
        ),
    ] = True
    cuda_graphs: Annotated[
        bool,
        Flag(
            "`0` turns CUDA graphs off.",
            BACKEND,
            metavar="SIZES",
            parse=_parse_graph_sizes,
            vllm_keyword="enforce_eager",
        ),
    ] = True

    speculate: Annotated[
        int, Flag("Draft tokens in each step, from n-grams or the draft model.", BACKEND, minimum=0)
    ] = 0
    draft_model: Path | None = None
    """Not a flag: the folder that `--draft-model-id` was downloaded to."""

    lora_adapters: Annotated[
        str | None,
        Flag(
            "Adapters to serve, with commas: each is `org/repo`, `org/repo@revision` or "
            "`name=path`.",
            ADAPTERS,
            "LIST",
        ),
    ] = None
    enable_lora: Annotated[
        bool, Flag("Make room for adapters. `--lora-adapters` implies it.", ADAPTERS)
    ] = False
    max_loras: Annotated[
        int, Flag("Adapters on the GPU at once. Others wait their turn.", ADAPTERS)
    ] = 8
    max_lora_rank: Annotated[
        int | None,
        Flag(
            "The largest rank of an adapter.",
            ADAPTERS,
            default_text=f"an engine's, else {DEFAULT_LORA_RANK} or the largest listed",
        ),
    ] = None
    lora_targets: tuple[str, ...] = OPTIONAL_LORA_TARGETS
    """Not a flag: those of the default that an adapter of this run may change."""

    llmapi_options: Annotated[
        Path | None,
        Flag("A YAML or JSON file of further arguments for TensorRT-LLM's `LLM`.", BACKEND),
    ] = None
    synthetic_step_seconds: Annotated[
        float, Flag("Pace the synthetic backend like a GPU.", BACKEND, minimum=0)
    ] = 0.0

    @property
    def host_cache_bytes(self) -> int:
        return int(self.host_cache_gib * 2**30)


class BackendKeywords(TypedDict, total=False):
    """The fields above as keywords of `LLM`, for type checkers."""

    # Begin generated: keywords (`make options`)
    max_input_tokens: int
    max_total_tokens: int
    max_batch_size: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    cuda_memory_fraction: float
    host_cache_gib: float
    trust_remote_code: bool
    random_weights: bool
    language_model_only: bool
    mm_processor_kwargs: str | dict[str, object]
    device: str
    dtype: str
    quantize: str
    kv_cache_dtype: str
    num_shard: int
    prefix_caching: bool
    cuda_graphs: bool
    speculate: int
    lora_adapters: str
    enable_lora: bool
    max_loras: int
    max_lora_rank: int
    llmapi_options: str | os.PathLike[str]
    synthetic_step_seconds: float
    # End generated
