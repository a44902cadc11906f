"""The executor backend's entry point, on the leader."""

import logging
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial

from tgi_trtllm import _native
from tgi_trtllm._backends.executor import ranks, settings
from tgi_trtllm._backends.executor.adapter import load_executor
from tgi_trtllm._backends.executor.loras import Loras
from tgi_trtllm._backends.grammar import XGrammarCheck
from tgi_trtllm._backends.grammar.xgrammar import unavailable
from tgi_trtllm._backends.link import native_adapter_hooks, native_grammar_check
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._trt_engines.checks import check_engine
from tgi_trtllm._trt_engines.engine import TrtEngine

logger = logging.getLogger(__name__)


def run(port: _native.Port, model: Model, options: BackendOptions) -> None:
    """The model is an engine: `launch.prepare` has built one for a checkpoint."""
    engine, limits = check_engine(model, options)
    config = settings.executor_config(engine, limits, options)
    loras = Loras.of(model, engine, options) if options.enable_lora else None
    config["lora"] = loras and loras.limits()
    with ExitStack() as stack:
        check_grammar = None
        if reason := _why_no_grammars(engine, port):
            logger.warning("Grammars and forced tool calls will be refused: %s.", reason)
        else:
            check = XGrammarCheck(port.tokenizer_json, port.eos_token_ids, engine.vocab_size)
            check_grammar = native_grammar_check(stack.enter_context(check))
            config["guided_decoding"] = check.tokenizer
        followers = ranks.start_followers(engine.world_size, config)
        executor = stack.enter_context(closing(load_executor(config, leader=True)))
        ranks.watch_followers(followers, executor.fail)
        limits = settings.fit_to_cache(limits, engine, options, executor.kv_tokens)
        hooks = None
        if loras:
            hooks = native_adapter_hooks(partial(loras.load, executor), executor.unload_lora)
        can = settings.capabilities(engine, adapters=options.enable_lora)
        executor.serve(port, asdict(limits), asdict(can), check_grammar, hooks)


def _why_no_grammars(engine: TrtEngine, port: _native.Port) -> str | None:
    if settings.speculates(engine):
        return "the Executor does not hold draft tokens to a grammar"
    if not port.eos_token_ids:
        return "the model has no EOS token to end one with"
    return unavailable()
