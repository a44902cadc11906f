"""What the Executor is told, and what clients may then ask of it."""

import logging
from dataclasses import replace
from typing import Any

from tgi_trtllm._backends.executor import ranks
from tgi_trtllm._backends.segments import SEGMENT_TOKENS
from tgi_trtllm._contract import Capabilities, Limits
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import LORA_FLAGS, BackendOptions
from tgi_trtllm._trt_engines.engine import NO_SPECULATION, TrtEngine

logger = logging.getLogger(__name__)

SUPPORTED_FLAGS = (
    "cuda_graphs",
    "cuda_memory_fraction",
    "dtype",
    "host_cache_gib",
    "kv_cache_dtype",
    "max_batch_prefill_tokens",
    "max_batch_size",
    "max_batch_total_tokens",
    "max_input_tokens",
    "max_total_tokens",
    "num_shard",
    "prefix_caching",
    "quantize",
    "trust_remote_code",
    *LORA_FLAGS,
)
"""Those that are fixed in an engine shape its build, or must agree with it."""

# The sampling kernel cuts a larger top-k down to this, in silence.
_MAX_TOP_K = 1024
# The Executor refuses the whole of the free memory, which is TGI's default.
_MAX_MEMORY_FRACTION = 0.95
# The sampler divides by the temperature in the logits' own type. Below this, float16 overflows
# and the likeliest tokens tie.
_MIN_HALF_TEMPERATURE = 0.005
# Where every layer has a window, prompts are read in multiples of this.
_WINDOWED_CHUNK_TOKENS = 256
# An engine that gathers logits allocates a step's after the KV cache has taken its share of the
# GPU, and before it frees the last step's. So twice this must fit in what the cache leaves.
_STEP_LOGITS_BYTES = 2**29
# A prompt's logits are pinned, and every stream waits while they are scored.
_PROMPT_LOGITS_BYTES = 2**31


def executor_config(engine: TrtEngine, limits: Limits, options: BackendOptions) -> dict[str, Any]:
    """The fields of `Config` in `backends/trtllm/src/config.rs`, but for grammars and LoRA."""
    windows = _attention_windows(engine, limits.max_total_tokens)
    chunk = engine.tokens_per_block
    if windows and max(windows) < engine.max_input_tokens:
        chunk = max(chunk, _WINDOWED_CHUNK_TOKENS)
    step = _step_tokens(engine, options, chunk)
    if engine.paged_context and step < chunk:
        raise UserError(
            f"--max-batch-prefill-tokens is {step}, and the engine reads prompts in blocks of "
            f"{chunk} tokens. Raise it, or leave it out."
        )
    block_reuse = engine.block_reuse and options.prefix_caching
    if options.host_cache_gib and not block_reuse:
        raise UserError(
            "--host-cache-gib holds prefixes, and this engine was built without the paged context "
            "that reusing them needs. Leave it out, or build the engine again."
        )
    fraction, longest = options.cuda_memory_fraction, engine.max_input_tokens
    return {
        "engine_folder": str(engine.folder),
        "vocab_size": engine.vocab_size,
        "max_input_tokens": longest if engine.paged_context else min(longest, step),
        "max_batch_size": limits.max_batch_size,
        "max_num_tokens": step,
        "tokens_per_block": engine.tokens_per_block,
        "pipeline_stages": engine.pipeline_parallel,
        "shared_folder": ranks.shared_folder() if engine.pipeline_parallel > 1 else "",
        "attention_windows": windows,
        "min_temperature": _MIN_HALF_TEMPERATURE if engine.logits_dtype == "float16" else 0,
        "kv_max_tokens": options.max_batch_total_tokens,
        "kv_memory_fraction": fraction and min(fraction, _MAX_MEMORY_FRACTION),
        "host_cache_bytes": options.host_cache_bytes,
        "chunked_context": engine.paged_context,
        "block_reuse": block_reuse,
        "cuda_graphs": options.cuda_graphs and not speculates(engine),
        "max_segment_tokens": SEGMENT_TOKENS,
    }


def _step_tokens(engine: TrtEngine, options: BackendOptions, chunk: int) -> int:
    step = options.max_batch_prefill_tokens or engine.max_num_tokens
    row = engine.vocab_size * (2 if engine.logits_dtype == "float16" else 4)
    most = max(_STEP_LOGITS_BYTES // row // chunk, 1) * chunk
    if not engine.gather_context_logits or step <= most:
        return step
    if engine.paged_context and not options.max_batch_prefill_tokens:
        logger.info("A step has at most %d tokens, as the engine keeps the logits of each", most)
        return most
    logger.warning(
        "The engine keeps the logits of a step's %d tokens, which take up to %.1f GiB of the GPU "
        "beside the KV cache. Leave that free with --cuda-memory-fraction, or lower "
        "--max-batch-prefill-tokens.",
        step,
        2 * step * row / 2**30,
    )
    return step


def _attention_windows(engine: TrtEngine, total: int) -> list[int]:
    windows = [min(window or total, total) for window in engine.attention_windows or ()]
    return windows if min(windows, default=total) < total else []


def speculates(engine: TrtEngine) -> bool:
    """An EAGLE, Medusa or lookahead engine has a decoder of its own, in place of the sampler."""
    return engine.speculative_mode != NO_SPECULATION


def capabilities(engine: TrtEngine, *, adapters: bool) -> Capabilities:
    options = {"seed", "priority", *["adapter"] * adapters}
    if speculates(engine):
        return Capabilities(options, max_top_k=_MAX_TOP_K)
    options |= {"sampling", "min_p", "typical_p", "penalties", "logit_bias"}
    options |= {"allowed_token_ids", "bad_words", "min_new_tokens", "logprobs"}
    # With pipeline stages, the logits are in another process than the responses.
    top_n = 20 if engine.pipeline_parallel == 1 else 0
    if top_n and engine.gather_context_logits:
        options.add("prompt_logprobs")
    scored = _PROMPT_LOGITS_BYTES // (4 * engine.vocab_size)
    return Capabilities(
        options, _MAX_TOP_K, top_n, max_scored_tokens=scored, grammar_excludes_typical_p=True
    )


def fit_to_cache(
    limits: Limits, engine: TrtEngine, options: BackendOptions, kv_tokens: int
) -> Limits:
    """If the cache cannot hold the engine's longest sequence, the Executor lowers its own limits,
    to no less than all of the cache but one block, and has no getter for them."""
    if kv_tokens == 0 or kv_tokens >= engine.max_total_tokens + engine.max_draft_tokens:
        return limits
    total = kv_tokens - engine.tokens_per_block - engine.max_draft_tokens
    if total >= limits.max_total_tokens:
        return limits
    hint = "Raise --cuda-memory-fraction or --max-batch-total-tokens, or use more GPUs"
    needed = options.max_total_tokens or (options.max_input_tokens or 1) + 1
    if total < needed:
        raise UserError(
            f"The KV cache holds {kv_tokens} tokens, too few for a sequence of {needed}. {hint}, "
            "or lower --max-total-tokens and --max-input-tokens."
        )
    logger.warning(
        "The KV cache holds %d tokens, so a sequence may have %d and not the engine's %d. %s.",
        kv_tokens,
        total,
        engine.max_total_tokens,
        hint,
    )
    longest = min(limits.max_input_tokens, total - 1)
    return replace(limits, max_total_tokens=total, max_input_tokens=longest)
