"""The arguments of `LLM`: what the flags fix, then the options file, then our defaults."""

import logging
from collections.abc import Iterator
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path
from typing import Any

from tgi_trtllm._backends.llmapi.library import Library
from tgi_trtllm._backends.llmapi.options_file import parse_options_file
from tgi_trtllm._backends.llmapi.speculation import Speculation
from tgi_trtllm._backends.llmapi.support import GEMMA_3, ignored_window, prefix_cache_obstacle
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.context import context_length
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import LORA_FLAGS, BackendOptions
from tgi_trtllm._options.backend import DEFAULT_LORA_RANK
from tgi_trtllm._trt_engines.lora import lora_arguments
from tgi_trtllm._trt_engines.recipe import (
    DEFAULT_BATCH_SIZE,
    DEFAULT_STEP_TOKENS,
    DEFAULT_TOTAL_TOKENS,
)

logger = logging.getLogger(__name__)

Arguments = dict[str, Any]

SUPPORTED_FLAGS = (
    "cuda_graphs",
    "cuda_memory_fraction",
    "draft_model_id",
    "dtype",
    "host_cache_gib",
    "kv_cache_dtype",
    "language_model_only",
    "llmapi_options",
    "max_batch_prefill_tokens",
    "max_batch_size",
    "max_batch_total_tokens",
    "max_input_tokens",
    "max_total_tokens",
    "num_shard",
    "prefix_caching",
    "random_weights",
    "speculate",
    "trust_remote_code",
    *LORA_FLAGS,
)

_OWN_TOKENIZER = "the server tokenizes by itself: use --tokenizer-name"
_RESERVED = {
    "model": "use --model-id",
    "revision": "use --revision",
    "dtype": "use --dtype",
    "trust_remote_code": "use --trust-remote-code",
    "max_input_len": "use --max-input-tokens",
    "tokenizer": _OWN_TOKENIZER,
    "tokenizer_mode": _OWN_TOKENIZER,
    "tokenizer_revision": _OWN_TOKENIZER,
    "custom_tokenizer": _OWN_TOKENIZER,
    "skip_tokenizer_init": _OWN_TOKENIZER,
    "num_postprocess_workers": "the server decodes text by itself",
    "guided_decoding_backend": "the server uses the one whose grammars it can check",
    "max_beam_width": "the server does no beam search",
    "backend": "the server uses the PyTorch runtime",
}


def check_precision(options: BackendOptions) -> None:
    if options.dtype == "float32":
        raise UserError("--backend llmapi cannot run --dtype float32. Use bfloat16 or float16.")
    if options.kv_cache_dtype not in (None, "fp8"):
        raise UserError(f"--kv-cache-dtype must be fp8, not {options.kv_cache_dtype}.")


def read_options_file(path: Path | None) -> Arguments:
    if path is None:
        return {}
    content = parse_options_file(path)
    if not isinstance(content, dict | None):
        raise UserError(f"{path} must hold arguments of LLM by name, as `attn_backend: TRTLLM`.")
    for name, why in _RESERVED.items():
        if name in (content or {}):
            raise UserError(f"{path} may not set {name}: {why}.")
    return content or {}


def merge_arguments(
    library: Library,
    model: Model,
    options: BackendOptions,
    speculation: Speculation | None,
    from_file: Arguments,
) -> Arguments:
    """Has a dict in the place of each configuration object."""
    path = options.llmapi_options
    for name in from_file:
        if not library.takes(name):
            known = list(library.api.TorchLlmArgs.model_fields)
            hint = "".join(f" Did you mean {m}?" for m in get_close_matches(str(name), known, 1))
            raise UserError(f"{path}: TensorRT-LLM {library.version} has no option {name}.{hint}")
    if "speculative_config" in from_file and speculation is None:
        raise UserError(f"{path} sets speculative_config, which only tunes --speculate. Add that.")
    for name in ("kv_cache_config", "speculative_config"):
        if not isinstance(from_file.get(name, {}), dict):
            raise UserError(f"{path}: {name} must hold options by name.")

    arguments = _defaults(library, model, options, speculation)
    for name, value in from_file.items():
        nested = isinstance(arguments.get(name), dict) and isinstance(value, dict)
        arguments[name] = arguments[name] | value if nested else value
    for name, value, flag in _fixed(library, options, speculation):
        section, _, key = name.rpartition(".")
        theirs = from_file.get(section, {}) if section else from_file
        if key in theirs and theirs[key] != value:
            raise UserError(f"{path} sets {name}, which collides with {flag}. Keep one of them.")
        (arguments[section] if section else arguments)[key] = value

    cache = arguments["kv_cache_config"]
    chunked = arguments["enable_chunked_prefill"]
    no_reuse = prefix_cache_obstacle(model, library.version, chunked=chunked)
    if no_reuse and "enable_block_reuse" not in cache:
        logger.warning("Prefix caching is off, as %s.", no_reuse)
        cache["enable_block_reuse"] = False
    if options.host_cache_gib and not cache.get("enable_block_reuse", True):
        raise UserError(
            "--host-cache-gib holds prefixes, and prefix caching is off for this model, release "
            "or options file. Leave it out."
        )
    _check_sizes(model, arguments)
    if "cuda_graph_config" not in arguments:
        sizes = _graph_sizes(arguments["max_batch_size"])
        arguments["cuda_graph_config"] = {"enable_padding": True, "batch_sizes": sizes}
    if arguments.get("sampler_type") == "TRTLLMSampler":
        arguments.setdefault("disable_overlap_scheduler", True)  # See `LogitsProcessor`.
    asked = options.max_total_tokens or from_file.get("max_seq_len")
    arguments["max_seq_len"] = _total_tokens(model, options, arguments, asked=bool(asked))
    return arguments


def configured(
    library: Library, arguments: Arguments, speculation: Speculation | None
) -> Arguments:
    """Puts the library's objects in the place of our dicts. It converts the others itself."""
    classes = {"kv_cache_config": "KvCacheConfig", "cuda_graph_config": "CudaGraphConfig"}
    if speculation:
        classes["speculative_config"] = speculation.configuration
    objects = {
        name: getattr(library.api, kind)(**arguments[name])
        for name, kind in classes.items()
        if isinstance(arguments[name], dict)
    }
    if isinstance(lora := arguments.get("lora_config"), dict):
        objects["lora_config"] = import_module("tensorrt_llm.lora_helper").LoraConfig(**lora)
    return arguments | objects


def _defaults(
    library: Library, model: Model, options: BackendOptions, speculation: Speculation | None
) -> Arguments:
    defaults: Arguments = {
        "max_batch_size": DEFAULT_BATCH_SIZE,
        "max_num_tokens": DEFAULT_STEP_TOKENS,
        "max_seq_len": context_length(model.config),
        "enable_chunked_prefill": True,
        "enable_iter_perf_stats": True,
        "kv_cache_config": {},
    }
    if model.config.get("model_type") == GEMMA_3:
        # Its layers use FlashInfer whatever this says, and fail on another backend's metadata.
        defaults["attn_backend"] = "FLASHINFER"
        defaults["enable_chunked_prefill"] = options.language_model_only
    if library.has_priorities:
        defaults["scheduler_config"] = {"waiting_queue_policy": "priority"}
    if speculation:
        defaults["speculative_config"] = dict(speculation.defaults)
    elif library.has_two_samplers:
        defaults["sampler_type"] = "TRTLLMSampler"
    return defaults


def _fixed(
    library: Library, options: BackendOptions, speculation: Speculation | None
) -> Iterator[tuple[str, Any, str]]:
    """Each argument that a flag decides: its dotted name, its value, and the flag."""
    fraction = options.cuda_memory_fraction
    given = (
        ("tensor_parallel_size", options.num_shard, "--num-shard"),
        ("max_batch_size", options.max_batch_size, "--max-batch-size"),
        ("max_seq_len", options.max_total_tokens, "--max-total-tokens"),
        ("max_num_tokens", options.max_batch_prefill_tokens, "--max-batch-prefill-tokens"),
        ("load_format", "dummy" if options.random_weights else None, "--random-weights"),
        ("kv_cache_config.max_tokens", options.max_batch_total_tokens, "--max-batch-total-tokens"),
        ("kv_cache_config.dtype", options.kv_cache_dtype, "--kv-cache-dtype"),
        ("kv_cache_config.host_cache_size", options.host_cache_bytes or None, "--host-cache-gib"),
        # 1 is TGI's default, and means no limit. The library needs room beside the cache.
        (
            "kv_cache_config.free_gpu_memory_fraction",
            None if fraction == 1 else fraction,
            "--cuda-memory-fraction",
        ),
    )
    yield from (entry for entry in given if entry[1] is not None)
    if not options.prefix_caching:
        yield "kv_cache_config.enable_block_reuse", False, "--no-prefix-caching"
    if options.enable_lora:
        lora = lora_arguments(options.max_lora_rank or DEFAULT_LORA_RANK, options.max_loras)
        yield from ((name, value, "--enable-lora") for name, value in lora.items())
    if not options.cuda_graphs:
        yield "cuda_graph_config", None, "--cuda-graphs 0"
    if speculation:
        for key, value in speculation.fixed.items():
            yield f"speculative_config.{key}", value, "--speculate"
        if library.has_two_samplers:
            # The C++ sampler takes one token a step.
            yield "sampler_type", "auto", "--speculate"


def _graph_sizes(batch: int) -> list[int]:
    """The library's own go from 128 to 256, so that 129 requests would cost as much as 256."""
    sizes = (1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, batch, 64))
    return [*(size for size in sizes if size < batch), batch]


def _total_tokens(
    model: Model, options: BackendOptions, arguments: Arguments, *, asked: bool
) -> int:
    total: int = arguments["max_seq_len"]
    if (window := ignored_window(model)) and total > window:
        reason = f"TensorRT-LLM ignores this model's sliding window of {window} tokens"
        if asked:
            raise UserError(f"{reason}. Lower --max-total-tokens, or use --backend embedded.")
        logger.warning("%s, so a sequence may have no more. --backend embedded has it.", reason)
        total = window
    # The C++ sampler's buffers, and what it copies in a step, grow with batch size x length.
    short = not asked and (options.max_input_tokens or 0) < DEFAULT_TOTAL_TOKENS < total
    if short and arguments.get("sampler_type") == "TRTLLMSampler":
        logger.info("The model allows %d tokens. Ask for them with --max-total-tokens.", total)
        return DEFAULT_TOTAL_TOKENS
    return total


def _check_sizes(model: Model, arguments: Arguments) -> None:
    context, total = context_length(model.config), arguments["max_seq_len"]
    if total is None:
        raise UserError(f"{model.id} does not state its context length. Pass --max-total-tokens.")
    sizes = ("max_batch_size", "max_num_tokens", "max_seq_len")
    for name in (*sizes, "tensor_parallel_size", "pipeline_parallel_size"):
        value = arguments.get(name, 1)
        if type(value) is not int or value < 1:
            raise UserError(f"{name} in --llmapi-options must be 1 or more, not {value!r}.")
    # The library would lower it with a warning, and cut the answers short.
    if context and total > context:
        raise UserError(f"--max-total-tokens is {total}, and {model.id} allows {context}.")
