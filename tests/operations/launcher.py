"""The real command, with a backend that misbehaves on request.

Before each step the backend reads the words in the file that FAULT_FILE names. `--backend
synthetic` is replaced by a scripted Python backend; the others get the embedded engine's step
wrapped, which also reaches the stand-ins that draw their tokens from it.
"""

import ctypes
import logging
import os
import sys
import time
from pathlib import Path

from tgi_trtllm._backends.link import Link
from tgi_trtllm._cli import main
from tgi_trtllm._contract import (
    Cancel,
    Capabilities,
    Limits,
    Prefill,
    Stats,
    Step,
    Token,
    Update,
)

STEP_SECONDS = 0.002
WORD = 1573  # An ordinary token of the default model.
CAPABILITIES = Capabilities(
    {"sampling", "seed", "min_p", "typical_p", "penalties", "logit_bias", "min_new_tokens"}
    | {"logprobs", "prompt_logprobs"},
    max_top_n=20,
)


def faults():
    return Path(os.environ["FAULT_FILE"]).read_text().split()


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def before_step():
    time.sleep(0.3 if "slow" in faults() else STEP_SECONDS)
    while "hang" in faults():
        time.sleep(STEP_SECONDS)
    if "hold-gil" in faults():
        hold_the_gil()
    if "fail" in faults():
        raise RuntimeError("injected fault")


def log_as_libraries_do():
    """huggingface_hub adds a handler of its own. transformers also stops propagation."""
    from huggingface_hub.utils.logging import get_logger

    get_logger("huggingface_hub.file_download").warning("Retrying a download")
    library = logging.getLogger("library")
    library.addHandler(logging.StreamHandler())
    library.propagate = False
    library.getChild("models").warning("Ignoring a setting")


def scripted_backend(port, model, options):
    log_as_libraries_do()
    while "load" in faults():
        time.sleep(STEP_SECONDS)
    limits = Limits(8191, 8192, options.max_batch_size or 64, 49152)
    try:
        with Link(port, limits, CAPABILITIES, None) as link:
            serve(link, limits.max_batch_size)
    finally:
        if "stay" in faults():
            hold_the_gil()


def serve(link, batch_size):
    requests, generated = {}, {}
    while (commands := link.receive(wait=not requests)) is not None:
        for command in commands:
            if isinstance(command, Cancel):
                requests.pop(command.id, None)
            else:
                requests[command.id], generated[command.id] = command, 0
        link.report(stats(len(requests), batch_size))
        before_step()
        now, step = faults(), Step()
        for request in list(requests.values())[:batch_size]:
            generated[request.id] += 1
            step.updates.append(update := next_update(request, generated[request.id], now))
            if update.end:
                del requests[request.id]
        link.send(step)
        link.report(stats(len(requests), batch_size))


def next_update(request, count, faults):
    if "fail-requests" in faults:
        return Update(request.id, end="failed", error="injected fault")
    return Update(
        request.id,
        [Token(WORD, -1.0)],
        prefill=Prefill(cached_tokens=1, queued_seconds=0.0) if count == 1 else None,
        drafted=4,
        accepted=1,
        end="length" if count == request.max_new_tokens else None,
    )


def stats(requests, batch_size):
    running = min(requests, batch_size)
    return Stats(requests - running, running, 16 * running, 16 * batch_size, preemptions=7)


def wrap_engine_step():
    from tgi_trtllm._embedded.engine import Engine

    step = Engine.step

    def faulty_step(engine):
        before_step()
        return step(engine)

    Engine.step = faulty_step


if __name__ == "__main__":
    if "synthetic" in sys.argv:
        from tgi_trtllm._backends.synthetic import backend

        backend.run = scripted_backend
    else:
        wrap_engine_step()
    main()
