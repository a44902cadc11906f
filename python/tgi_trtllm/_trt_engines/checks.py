"""Everything that can be known about an engine's chances before TensorRT-LLM is loaded."""

import logging

from tgi_trtllm._contract import Limits
from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import number_gpus_by_bus, visible_gpus
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions, flag_name
from tgi_trtllm._options.backend import DEFAULT_LORA_RANK
from tgi_trtllm._trt_engines.engine import TrtEngine
from tgi_trtllm._trt_engines.problems import (
    Problem,
    file_problems,
    gpu_problems,
    our_name,
    refusal,
    release_problems,
)
from tgi_trtllm._trt_engines.recipe import KV_CACHE_DTYPES, QUANTIZATIONS
from tgi_trtllm._trt_engines.vocabulary import tokenizer_problems

logger = logging.getLogger(__name__)


def check_engine(model: Model, options: BackendOptions) -> tuple[TrtEngine, Limits]:
    """The limits are the user's, and otherwise the engine's. Raises with every problem at once."""
    engine = TrtEngine.read(model.folder)
    trust = options.trust_remote_code
    problems = [
        *machine_problems(engine),
        *tokenizer_problems(engine, model.tokenizer_folder, trust_remote_code=trust),
        *_build_option_problems(engine, options),
        *_lora_problems(engine, options),
        *_limit_problems(engine, options),
    ]
    if problems:
        raise refusal(engine, model.id, problems, model.tokenizer_folder)
    if engine.manifest is None:
        logger.warning(
            "%s was not built by `tgi-trtllm build-engine`, and does not record its GPU. If "
            "TensorRT cannot deserialize it, build it again on this machine.",
            model.id,
        )
    if engine.attention_windows is None:
        logger.warning(
            "%s does not record whether its model has a sliding window. If it has, answers "
            "degrade past it. Running its `tgi-trtllm build-engine` command again records it.",
            model.id,
        )
    number_gpus_by_bus()
    return engine, _limits(engine, options)


def machine_problems(engine: TrtEngine) -> list[Problem]:
    gpus = visible_gpus()
    return [*release_problems(engine), *file_problems(engine), *gpu_problems(engine, gpus)]


def _build_option_problems(engine: TrtEngine, options: BackendOptions) -> list[Problem]:
    """These are fixed when an engine is built, so at start-up they can only agree with it."""
    fixed = {
        "dtype": engine.dtype,
        "quantize": our_name(QUANTIZATIONS, engine.quantization) or engine.quantization,
        "kv_cache_dtype": our_name(KV_CACHE_DTYPES, engine.kv_cache_quantization)
        or engine.kv_cache_quantization,
    }
    buildable = {
        "dtype": ("float16", "bfloat16"),
        "quantize": tuple(QUANTIZATIONS),
        "kv_cache_dtype": tuple(KV_CACHE_DTYPES),
    }
    problems = []
    for field, built in fixed.items():
        asked = getattr(options, field)
        if asked and asked.lower() != (built or "").lower():
            text = (
                f"{flag_name(field)} is {asked}, and the engine was built with {built or 'none'}. "
                f"Leave out {flag_name(field)}."
            )
            problems.append(Problem(text, {field: asked} if asked in buildable[field] else None))
    if options.num_shard not in (None, engine.tensor_parallel, engine.world_size):
        text = (
            f"--num-shard is {options.num_shard}, and the engine was built for "
            f"{engine.world_size}. Leave out --num-shard."
        )
        shards = {"tensor_parallel_size": options.num_shard, "pipeline_parallel_size": 1}
        problems.append(Problem(text, shards))
    return problems


def _lora_problems(engine: TrtEngine, options: BackendOptions) -> list[Problem]:
    asked, built = options.max_lora_rank, engine.max_lora_rank
    if not options.enable_lora:
        return []
    if not built:  # The Executor would drop a request's adapter, and answer as the base model.
        text = "It was not built for LoRA adapters on all of its linear layers."
        return [Problem(text, {"max_lora_rank": asked or DEFAULT_LORA_RANK})]
    if engine.max_draft_tokens:
        return [Problem("It has draft tokens, which are not combined with adapters.")]
    if engine.dtype not in ("float16", "bfloat16"):
        return [
            Problem(f"Adapters need a 16-bit engine, not {engine.dtype}.", {"dtype": "float16"})
        ]
    if asked and asked > built:
        text = f"--max-lora-rank is {asked}, and the engine allows {built}."
        return [Problem(text, {"max_lora_rank": asked})]
    return []


def _limit_problems(engine: TrtEngine, options: BackendOptions) -> list[Problem]:
    ceilings = {
        "max_total_tokens": engine.max_total_tokens,
        "max_input_tokens": engine.max_input_tokens,
        "max_batch_size": engine.max_batch_size,
        "max_batch_prefill_tokens": engine.max_num_tokens,
    }
    problems = []
    for field, ceiling in ceilings.items():
        asked = getattr(options, field)
        if asked is None or asked <= ceiling:
            continue
        rebuild = {field: asked}
        if field == "max_input_tokens":
            total = options.max_total_tokens or 0
            rebuild = {"max_total_tokens": max(asked + 1, total, engine.max_total_tokens)}
            if not engine.paged_context:
                rebuild["max_batch_prefill_tokens"] = max(asked, engine.max_num_tokens)
        text = f"{flag_name(field)} is {asked}, and the engine allows {ceiling}."
        problems.append(Problem(f"{text} Lower it, or leave it out.", rebuild))
    return problems


def _total_tokens(engine: TrtEngine, options: BackendOptions) -> int:
    total = options.max_total_tokens or engine.max_total_tokens
    windows = engine.attention_windows or ()
    window = min(filter(None, windows), default=total)
    # Each stage would start the pattern of windows again, and rewinding drafts needs one window.
    can_mix = engine.pipeline_parallel == 1 and not engine.max_draft_tokens
    if total <= window or len(windows) == 1 or can_mix:
        return total
    reason = (
        "With pipeline stages or draft tokens, an engine cannot mix sliding and full attention, "
        f"so a sequence may have {window} tokens"
    )
    if options.max_total_tokens:
        raise UserError(f"{reason}. Lower --max-total-tokens, or leave it out.")
    logger.warning("%s.", reason)
    return window


def _limits(engine: TrtEngine, options: BackendOptions) -> Limits:
    total = _total_tokens(engine, options)
    longest = min(engine.max_input_tokens, total - 1)
    step = options.max_batch_prefill_tokens
    if step and not engine.paged_context:
        longest = min(longest, step)
    if options.max_input_tokens and options.max_input_tokens > longest:
        raise UserError(
            f"--max-input-tokens is {options.max_input_tokens}, and the other limits allow "
            f"{longest}. It must be below --max-total-tokens and, on an engine that cannot read "
            "prompts in chunks, at most --max-batch-prefill-tokens."
        )
    return Limits(
        max_input_tokens=options.max_input_tokens or longest,
        max_total_tokens=total,
        max_batch_size=options.max_batch_size or engine.max_batch_size,
        vocab_size=engine.vocab_size,
    )
