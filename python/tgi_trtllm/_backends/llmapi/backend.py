"""Loads the `LLM`, learns its limits, and serves the port."""

import asyncio
import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tgi_trtllm import _native
from tgi_trtllm._backends.link import Link
from tgi_trtllm._backends.llmapi.adapters import Adapters
from tgi_trtllm._backends.llmapi.arguments import (
    Arguments,
    check_precision,
    configured,
    merge_arguments,
    read_options_file,
)
from tgi_trtllm._backends.llmapi.generation import Generator
from tgi_trtllm._backends.llmapi.grammars import open_grammars
from tgi_trtllm._backends.llmapi.images import TextPrompts
from tgi_trtllm._backends.llmapi.library import import_library, require_release
from tgi_trtllm._backends.llmapi.request_loop import RequestLoop, warm_up
from tgi_trtllm._backends.llmapi.sampler import LibrarySampler
from tgi_trtllm._backends.llmapi.speculation import choose_speculation
from tgi_trtllm._backends.llmapi.statistics import Statistics
from tgi_trtllm._backends.llmapi.support import (
    adapter_obstacle,
    gpu_obstacle,
    image_obstacle,
    model_obstacle,
)
from tgi_trtllm._contract import Limits
from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import GpuInfo, number_gpus_by_bus, shortage, visible_gpus
from tgi_trtllm._images.families import family_of
from tgi_trtllm._images.loader import ImageLoader, open_loader
from tgi_trtllm._model.config import read_config
from tgi_trtllm._model.model import Model, setting
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._trt_engines.checkpoint import linked_folder, readable_checkpoint
from tgi_trtllm._trt_engines.lora import LoraShapes
from tgi_trtllm._trt_engines.weight_format import weight_format

logger = logging.getLogger(__name__)


def run(port: _native.Port, model: Model, options: BackendOptions) -> None:
    require_release()
    check_precision(options)
    from_file = read_options_file(options.llmapi_options)
    gpu = check_machine(model, options)
    vocab_size = vocabulary_size(model)
    trust = options.trust_remote_code

    library = import_library()
    with ExitStack() as stack:
        if options.draft_model:
            draft = linked_folder(options.draft_model, {}, trust_remote_code=trust)
            options = replace(options, draft_model=stack.enter_context(draft))
        speculation = choose_speculation(library, model, options)
        arguments = merge_arguments(library, model, options, speculation, from_file)
        sampler = LibrarySampler.of(library, arguments, speculation, vocab_size)
        if speculation:
            logger.info("Drafting %d tokens a step by %s", options.speculate, speculation.method)

        loader = stack.enter_context(_open_images(port, model, options, arguments))
        adapters = None
        if options.enable_lora:
            shapes = LoraShapes.of(model, arguments.get("tensor_parallel_size", 1))
            rank = arguments["lora_config"]["max_lora_rank"]
            scratch = Path(stack.enter_context(TemporaryDirectory(prefix="tgi-trtllm-adapters-")))
            adapters = Adapters(library, shapes, options.max_loras, rank, scratch)

        dtype = sixteen_bit_dtype(model, options)
        folder = stack.enter_context(readable_checkpoint(model, dtype, trust_remote_code=trust))
        grammars = stack.enter_context(
            open_grammars(model, port.tokenizer_json, port.eos_token_ids, vocab_size)
        )
        try:
            llm = library.load(
                model=str(folder),
                trust_remote_code=trust,
                tokenizer=grammars.tokenizer,
                guided_decoding_backend=grammars.engine,
                **configured(library, arguments, speculation),
            )
        except Exception as error:
            # The library wraps the error of its worker, which is the one that says why.
            cause = error.__cause__ or error
            obstacle = model_obstacle(model, gpu)
            raise UserError(
                f"TensorRT-LLM {library.version} could not load {model.id}: "
                f"{type(cause).__name__}: {cause}"
                + (f"\nTry --backend embedded, since {obstacle}." if obstacle else "")
            ) from error
        stack.callback(llm.shutdown)
        loader = loader if loader and loader.start() else None
        texts = TextPrompts(model, port.tokenizer_json, loader) if loader else None
        longest = _longest_prompt(arguments, arguments["max_seq_len"])
        generator = Generator(llm, sampler, grammars, options.speculate, longest, adapters, texts)
        asyncio.run(_serve(port, generator, options, arguments, loader))


def _open_images(
    port: _native.Port, model: Model, options: BackendOptions, arguments: Arguments
) -> AbstractContextManager[ImageLoader | None]:
    if options.language_model_only or family_of(model) is None:
        return nullcontext()
    if obstacle := image_obstacle(model, arguments):
        logger.warning("Serving text only, as %s. --backend embedded takes images", obstacle)
        return nullcontext()
    return open_loader(model, options, port.image_limits, wants_pixels=True)


def check_machine(model: Model, options: BackendOptions) -> GpuInfo:
    """Refuses what the library would fail on obscurely, or not at all. Returns the first GPU."""
    gpus = visible_gpus()
    if fault := shortage(options.num_shard or 1, gpus):
        raise UserError(fault)
    if fault := gpu_obstacle(gpus[0]):
        raise UserError(f"{fault}. Use --backend embedded.")
    if fault := adapter_obstacle(model, options):
        raise UserError(
            f"--backend llmapi takes no --lora-adapters here: {fault}. Use --backend embedded."
        )
    if (weights := weight_format(model)) and weights.misread:
        raise UserError(
            f"{model.id} is quantized with {weights.name}, which TensorRT-LLM would take for "
            "another format. Try --backend embedded, or serve the original checkpoint."
        )
    number_gpus_by_bus()
    return gpus[0]


def vocabulary_size(model: Model) -> int:
    """Some configurations leave it to transformers' default."""
    if not setting(model, "vocab_size") and model.config.get("model_type"):
        model = replace(model, config=read_config(model.config).settings)
    if not (size := setting(model, "vocab_size")):
        raise UserError(f"The config.json of {model.id} lacks vocab_size. Add it.")
    return int(size)


async def _serve(
    port: _native.Port,
    generator: Generator,
    options: BackendOptions,
    arguments: Arguments,
    images: ImageLoader | None,
) -> None:
    """The first request binds the library to its event loop, so that one runs here too."""
    await warm_up(generator)
    statistics = Statistics(generator.llm, enabled=arguments["enable_iter_perf_stats"])
    await statistics.refresh()
    if arguments["kv_cache_config"].get("host_cache_size"):
        statistics.set_host_tier_apart()
    cache, block = statistics.stats.kv_tokens_total, statistics.stats.kv_block_size
    limits = _limits(options, arguments, cache, block, generator.sampler.vocab_size)
    can, adapters = generator.sampler.capabilities, generator.adapters
    if adapters:
        can = replace(can, options=can.options | {"adapter"})
    if texts := generator.text_prompts:  # The library's tokens of a prompt may not be ours.
        can = replace(can, options=can.options - {"prompt_logprobs"})
        images = images if texts.tells_images_apart(generator.llm) else None
    load, unload = (adapters.load, adapters.unload) if adapters else (None, None)
    with Link(port, limits, can, generator.grammars.check, load, unload, images) as link:
        statistics.stats.kv_tokens_used = 0
        link.report(statistics.stats)
        await RequestLoop(link, generator, statistics).serve()


def sixteen_bit_dtype(model: Model, options: BackendOptions) -> str | None:
    """The library's attention kernels need 16 bits."""
    own = setting(model, "dtype", "torch_dtype")
    return options.dtype or ("bfloat16" if own == "float32" else None)


def _longest_prompt(arguments: Arguments, total: int) -> int:
    step: int = total if arguments["enable_chunked_prefill"] else arguments["max_num_tokens"]
    return min(total - 1, step)


def _limits(
    options: BackendOptions,
    arguments: Arguments,
    cache: int,
    tokens_per_block: int,
    vocab_size: int,
) -> Limits:
    total = arguments["max_seq_len"]
    # When one sequence does not fit in the cache, the library shortens them all and tells nobody.
    if 0 < cache < total:
        if options.max_total_tokens:
            raise UserError(
                f"--max-total-tokens is {total}, and the KV cache holds {cache} tokens. Lower it, "
                "or make room with --kv-cache-dtype fp8 or --num-shard."
            )
        total = max(2, cache - tokens_per_block - 2 * options.speculate)
        logger.warning("The KV cache limits a sequence to %d tokens", total)
    longest = _longest_prompt(arguments, total)
    if options.max_input_tokens and options.max_input_tokens > longest:
        raise UserError(
            f"--max-input-tokens is {options.max_input_tokens}, and a prompt can have {longest} "
            "here. Lower it, or leave it out."
        )
    return Limits(
        max_input_tokens=options.max_input_tokens or longest,
        max_total_tokens=total,
        max_batch_size=arguments["max_batch_size"],
        vocab_size=vocab_size,
    )
