"""Serves the bridge with the embedded engine."""

import gc
import logging
from concurrent.futures import Future
from contextlib import ExitStack, closing

import torch

from tgi_trtllm import _native
from tgi_trtllm._backends.link import Link
from tgi_trtllm._contract import Cancel, Capabilities
from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._embedded.warm_up import warm_up
from tgi_trtllm._embedded.worker.memory import explaining_out_of_memory
from tgi_trtllm._embedded.worker.ranks.leader import start_worker
from tgi_trtllm._images.loader import ImageLoader, open_loader
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions

_log = logging.getLogger(__name__)


def capabilities(implementation: str, *, adapters: bool) -> Capabilities:
    options = {"sampling", "seed", "min_p", "typical_p", "penalties", "logit_bias", "priority"}
    options |= {"min_new_tokens", "allowed_token_ids", "bad_words", "logprobs", "prompt_logprobs"}
    if adapters:
        options.add("adapter")
    return Capabilities(options, max_top_n=20, model_implementation=implementation)


def run(port: _native.Port, model: Model, options: BackendOptions) -> None:
    try:
        with open_loader(model, options, port.image_limits) as images, ExitStack() as stack:
            failure: Future[str] = Future()
            failure.add_done_callback(lambda reason: port.fail(reason.result()))
            _serve(_start(port, model, options, stack, failure), port, images, failure)
    finally:
        # A program that goes on, such as a notebook, gets the device's memory back.
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()


def _start(
    port: _native.Port,
    model: Model,
    options: BackendOptions,
    stack: ExitStack,
    failure: Future[str],
) -> Engine:
    """`stack` closes the worker. `failure` gets the reason when another rank fails."""
    config = resolve(options, model.config)
    _log.info(
        "The embedded engine runs on %s, in %s%s%s%s",
        config.device_note,
        str(config.dtype).removeprefix("torch."),
        ", with FP8 weights" if options.quantize else "",
        ", with an FP8 cache" if options.kv_cache_dtype else "",
        f", as the first of {config.ranks} ranks" if config.ranks > 1 else "",
    )
    if options.quantize and config.device.type == "cpu":
        _log.warning("The CPU only emulates FP8: it shows the answers, and is slower than float32")
    with explaining_out_of_memory(model.folder, config):
        worker = start_worker(model.folder, config, failure.set_result)
        stack.callback(worker.close)
        engine = Engine(worker, config, port.tokenizer_json, port.eos_token_ids)
        warm_up(engine)
    _log.info(
        "The KV cache holds %d tokens, shared by up to %d sequences of at most %d tokens",
        engine.stats.kv_tokens_total,
        engine.limits.max_batch_size,
        engine.limits.max_total_tokens,
    )
    if host_tokens := engine.stats.host_tokens_total:
        _log.info("Host memory holds %d tokens of prefixes", host_tokens)
    return engine


def _serve(
    engine: Engine, port: _native.Port, images: ImageLoader | None, failure: Future[str]
) -> None:
    capacity = engine.worker.capacity
    if images and not (capacity.images and images.start()):
        images.close()
        images = None
    # A full collection would walk all of PyTorch's objects, and stall every stream meanwhile.
    gc.freeze()
    can = capabilities(capacity.model_implementation, adapters=bool(capacity.adapters))
    hooks = engine.grammars.check, engine.load_adapter, engine.unload_adapter
    with closing(engine), Link(port, engine.limits, can, *hooks, images) as link:
        failure.add_done_callback(lambda reason: link.fail(reason.result()))
        link.report(engine.stats)
        while (commands := link.receive(wait=not engine.busy)) is not None:
            for command in commands:
                if isinstance(command, Cancel):
                    engine.cancel(command.id)
                else:
                    engine.add(command)
            link.send(engine.step())
            link.report(engine.stats)
