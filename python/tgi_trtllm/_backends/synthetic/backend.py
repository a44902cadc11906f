"""Starts the synthetic backend, which runs in Rust without the GIL."""

import json
from dataclasses import asdict

from tgi_trtllm import _native
from tgi_trtllm._backends.link import native_image_hooks
from tgi_trtllm._contract import Limits
from tgi_trtllm._images.families import family_of
from tgi_trtllm._model.context import context_length
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import LORA_FLAGS, BackendOptions

SUPPORTED_FLAGS = (
    "max_batch_size",
    "max_input_tokens",
    "max_total_tokens",
    "mm_processor_kwargs",
    "synthetic_step_seconds",
    "trust_remote_code",
    *LORA_FLAGS,
)
IGNORED_FLAGS = (
    "cuda_graphs",
    "cuda_memory_fraction",
    "device",
    "draft_model_id",
    "dtype",
    "host_cache_gib",
    "kv_cache_dtype",
    "language_model_only",
    "llmapi_options",
    "max_batch_prefill_tokens",
    "max_batch_total_tokens",
    "num_shard",
    "prefix_caching",
    "quantize",
    "random_weights",
    "speculate",
)
"""So that it can take the place of any backend on a command line."""

_DEFAULT_TOTAL_TOKENS = 8192
_DEFAULT_BATCH_SIZE = 4096


def run(port: _native.Port, model: Model, options: BackendOptions) -> None:
    limits = _limits(model, options, port.tokenizer_json)
    settings = {"limits": asdict(limits), "step_seconds": options.synthetic_step_seconds}
    if family_of(model) is None:
        return _native.run_synthetic(port, settings)
    from tgi_trtllm._images.loader import open_loader

    with open_loader(model, options, port.image_limits) as loader:
        images = loader if loader and loader.start() else None
        _native.run_synthetic(port, settings, native_image_hooks(images))


def _limits(model: Model, options: BackendOptions, tokenizer_json: str) -> Limits:
    """The model's own, unless the options ask for more: there is no memory to run out of."""
    context = context_length(model.config) or _DEFAULT_TOTAL_TOKENS
    total = options.max_total_tokens or max(context, (options.max_input_tokens or 0) + 1)
    tokenizer = json.loads(tokenizer_json)
    added = [token["id"] + 1 for token in tokenizer.get("added_tokens", [])]
    return Limits(
        max_input_tokens=options.max_input_tokens or total - 1,
        max_total_tokens=total,
        max_batch_size=options.max_batch_size or _DEFAULT_BATCH_SIZE,
        vocab_size=max([len(tokenizer["model"]["vocab"]), *added]),
    )
