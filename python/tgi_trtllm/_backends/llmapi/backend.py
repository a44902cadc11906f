"""Loads the `LLM`, learns its limits, and serves the port."""

import asyncio
import logging
from contextlib import ExitStack

from tgi_trtllm import _native
from tgi_trtllm._backends.link import GrammarCheck, Link
from tgi_trtllm._backends.llmapi.arguments import (
    Arguments,
    check_precision,
    configured,
    merge_arguments,
    read_options_file,
)
from tgi_trtllm._backends.llmapi.generation import Generator
from tgi_trtllm._backends.llmapi.grammars import open_grammars
from tgi_trtllm._backends.llmapi.library import import_library, require_release
from tgi_trtllm._backends.llmapi.request_loop import RequestLoop, probe
from tgi_trtllm._backends.llmapi.sampler import LibrarySampler
from tgi_trtllm._backends.llmapi.speculation import choose_speculation
from tgi_trtllm._backends.llmapi.statistics import Statistics
from tgi_trtllm._contract import Limits
from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import number_gpus_by_bus, shortage, visible_gpus
from tgi_trtllm._model.model import Model, setting
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._trt_engines.checkpoint import readable_checkpoint

logger = logging.getLogger(__name__)


def run(port: _native.Port, model: Model, options: BackendOptions) -> None:
    require_release()
    check_precision(options)
    from_file = read_options_file(options.llmapi_options)
    if fault := shortage(options.num_shard or 1, visible_gpus()):
        raise UserError(fault)
    number_gpus_by_bus()
    vocab_size = setting(model, "vocab_size")
    if not vocab_size:
        raise UserError(f"The config.json of {model.id} lacks vocab_size. Add it.")

    library = import_library()
    speculation = choose_speculation(library, model, options)
    arguments = merge_arguments(library, model, options, speculation, from_file)
    sampler = LibrarySampler.of(library, arguments, speculation, vocab_size)
    if speculation:
        logger.info("Drafting %d tokens a step by %s", options.speculate, speculation.method)

    with ExitStack() as stack:
        folder = stack.enter_context(readable_checkpoint(model, sixteen_bit_dtype(model, options)))
        grammars = stack.enter_context(
            open_grammars(model, port.tokenizer_json, port.eos_token_ids, vocab_size)
        )
        try:
            llm = library.api.LLM(
                model=str(folder),
                trust_remote_code=options.trust_remote_code,
                tokenizer=grammars.tokenizer,
                guided_decoding_backend=grammars.engine,
                **configured(library, arguments, speculation),
            )
        except Exception as error:
            # The library wraps the error of its worker, which is the one that says why.
            cause = error.__cause__ or error
            raise UserError(
                f"TensorRT-LLM {library.version} could not load {model.id}: "
                f"{type(cause).__name__}: {cause}"
            ) from error
        stack.callback(llm.shutdown)
        generator = Generator(llm, sampler, grammars.special_token_ids, options.speculate)
        asyncio.run(_serve(port, generator, options, arguments, grammars.check))


async def _serve(
    port: _native.Port,
    generator: Generator,
    options: BackendOptions,
    arguments: Arguments,
    check: GrammarCheck | None,
) -> None:
    """The first request binds the library to its event loop, so that one runs here too."""
    await probe(generator)
    statistics = Statistics(generator.llm, enabled=arguments["enable_iter_perf_stats"])
    await statistics.refresh()
    limits = _limits(options, arguments, statistics, generator.sampler.vocab_size)
    with Link(port, limits, generator.sampler.capabilities, check) as link:
        statistics.stats.kv_tokens_used = 0
        link.report(statistics.stats)
        await RequestLoop(link, generator, statistics).serve()


def sixteen_bit_dtype(model: Model, options: BackendOptions) -> str | None:
    """The library's attention kernels need 16 bits."""
    own = setting(model, "dtype", "torch_dtype")
    return options.dtype or ("bfloat16" if own == "float32" else None)


def _limits(
    options: BackendOptions, arguments: Arguments, statistics: Statistics, vocab_size: int
) -> Limits:
    total = arguments["max_seq_len"]
    # When one sequence does not fit in the cache, the library shortens them all and tells nobody.
    cache = statistics.stats.kv_tokens_total
    if 0 < cache < total:
        if options.max_total_tokens:
            raise UserError(
                f"--max-total-tokens is {total}, and the KV cache holds {cache} tokens. Lower it, "
                "or make room with --kv-cache-dtype fp8 or --num-shard."
            )
        total = max(2, cache - statistics.tokens_per_block - 2 * options.speculate)
        logger.warning("The KV cache limits a sequence to %d tokens", total)
    longest = total - 1
    if not arguments["enable_chunked_prefill"]:
        longest = min(longest, arguments["max_num_tokens"])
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
