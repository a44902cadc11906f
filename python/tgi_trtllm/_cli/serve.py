"""`tgi-trtllm serve`."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NoReturn

import click

from tgi_trtllm import _native
from tgi_trtllm._cli import logs
from tgi_trtllm._cli.command import PATH, option, options
from tgi_trtllm._cli.model_flags import MODEL_FLAGS, name_model, runtime_options
from tgi_trtllm._cli.server_flags import SERVER_FLAGS, ServerOptions, server_options
from tgi_trtllm._cli.tgi_flags import TGI_FLAGS, tgi_notes
from tgi_trtllm._cli.vllm import Translation, VllmCommand
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._options.watchdog import watchdog_seconds

logger = logging.getLogger(__name__)

_BACKEND_EXIT_SECONDS = 4
_CLEAN_UP_SECONDS = 3


@click.command(cls=VllmCommand)
@click.argument("model", required=False)
@options((MODEL_FLAGS | SERVER_FLAGS | TGI_FLAGS).values())
@option(
    "--config",
    type=PATH,
    metavar="FILE",
    expose_value=False,
    help="A YAML or JSON file of flags, such as `port: 8000`. The command line wins over it, "
    "and it wins over variables. It has no variable.",
)
def serve(model: str | None, vllm: Translation, **values: Any) -> None:
    """Serve a model over HTTP.

    MODEL is another way to give --model-id. Each flag is also an environment variable:
    --max-input-tokens is MAX_INPUT_TOKENS. TGI's and vLLM's flags are accepted too.
    """
    logs.to_router(json=values["json_output"])
    notes = vllm.notes()
    name_model(model, values)
    asked, serving = runtime_options(values), server_options(values)
    for note in notes + tgi_notes(values):
        logger.info("%s", note)
    _stop_at_signals()
    try:
        _serve(asked, serving)
    except KeyboardInterrupt:
        _stop()


def _serve(asked: RuntimeOptions, serving: ServerOptions) -> None:
    from tgi_trtllm._backends.select import possible_backends
    from tgi_trtllm._model.adapters import fetch_latest_adapter
    from tgi_trtllm._runtime import Runtime, plan
    from tgi_trtllm._trt_engines.locate import holds_engine

    # Listening comes first, so that liveness probes pass during a long download. But an engine may
    # need several ranks, and then the port is the leader's.
    model = asked.model
    is_engine = asked.backend == "auto" and holds_engine(model.model_id, model.revision)
    backends = possible_backends(asked.backend, is_engine=is_engine)
    server = None
    if not any(backend.ranks for backend in backends):
        server = _listen(serving, asked, {kind for one in backends for kind in one.devices})
    planned = plan(asked, loads_adapters=serving.loads_adapters)
    ranks = planned.backend.ranks
    if ranks and (status := ranks.run(planned.model, planned.options)) is not None:
        sys.exit(status)
    server = server or _listen(serving, asked, planned.backend.devices)

    planned = replace(planned, model=serving.sampling_defaults.apply(planned.model))
    runtime = Runtime(planned, serving.router)
    try:
        runtime.start()
        server.serve(runtime.router, fetch_latest_adapter if serving.loads_adapters else None)
    except UserError as error:
        logs.report(error)
        runtime.close(_BACKEND_EXIT_SECONDS)
        _exit_now(1)
    except RuntimeError:  # The backend died, and the router has logged why.
        runtime.close(_BACKEND_EXIT_SECONDS)
        _exit_now(1)
    if not runtime.close(_BACKEND_EXIT_SECONDS):
        _exit_now(0)


def _listen(
    serving: ServerOptions, asked: RuntimeOptions, devices: Collection[str]
) -> _native.Server:
    seconds = watchdog_seconds(asked, devices)
    server = _native.Server({"watchdog_timeout": seconds} | serving.server)
    _stop_at_signals()  # Binding puts Python's default handlers back.
    return server


def _stop_at_signals() -> None:
    """Until the router serves. A container's first process ignores SIGTERM without a handler."""

    def interrupt(_number: int, _frame: object) -> NoReturn:
        # Unwinding ends a build and removes its files, but would wait for a stalled download.
        threading.Timer(_CLEAN_UP_SECONDS, _stop).start()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)


def _stop() -> NoReturn:
    logger.info("Stopped while starting")
    _exit_now(0)


def _exit_now(status: int) -> NoReturn:
    """Python's own exit would wait for downloads, or in MPI_Finalize for ranks that never come."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
