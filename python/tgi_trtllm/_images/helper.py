"""The process that holds a model's processor. For each socket that it is sent, it forks a worker,
which so starts at once and shares its memory."""

import gc
import json
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tgi_trtllm._errors import UserError
from tgi_trtllm._images.decoding import decode
from tgi_trtllm._images.families import FAMILIES
from tgi_trtllm._images.wire import Arrays, Window, map_window, receive, send
from tgi_trtllm._images.workers import IMAGE_SECONDS, Settings

_Process = Callable[[Image.Image], tuple[dict[str, Any], Arrays]]
_THREADS = min(os.cpu_count() or 1, 4)
"""Of one worker, for a processor that works in PyTorch."""


def _load(settings: Settings) -> _Process:
    from tgi_trtllm._images.processor import Processor

    processor = Processor(
        FAMILIES[settings.model_type],
        Path(settings.folder),
        Path(settings.tokenizer_folder),
        settings.processor_kwargs,
    )

    def process(image: Image.Image) -> tuple[dict[str, Any], Arrays]:
        ids, expansion, inputs = processor(image)
        if not (tokens := ids.count(settings.token_id)):
            raise RuntimeError(f"it gives no token {settings.token_id}, which config.json names")
        facts = {"expansion": expansion, "tokens": tokens, "pixels": image.width * image.height}
        return facts, {"pixels": np.asarray(image)} if settings.wants_pixels else inputs

    # This also does the imports that transformers and Pillow put off.
    Image.init()
    process(Image.new("RGB", (64, 64)))
    return process


def _work(connection: socket.socket, window: Window, process: _Process, max_pixels: int) -> None:
    import torch

    os.nice(5)  # Running streams come first.
    torch.set_num_threads(_THREADS)
    while True:
        _, arrays = receive(connection, window)
        signal.alarm(IMAGE_SECONDS)
        try:
            answer = process(decode(arrays["file"].tobytes(), max_pixels))
        except UserError as error:
            answer = {"fault": str(error)}, {}
        signal.alarm(0)
        send(connection, *answer, window)
        del arrays, answer


def main(control: socket.socket, settings: Settings) -> None:
    try:
        process = _load(settings)
    except Exception as error:  # The processor's code is not ours, and may raise anything.
        cause = error.__cause__ or error
        return send(control, f"{type(cause).__name__}: {cause}")
    send(control, None)
    gc.freeze()  # A collection in a worker would copy the pages that it shares.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        with (
            socket.socket(fileno=descriptors[0]) as connection,
            os.fdopen(descriptors[1]) as window,
        ):
            if os.fork() == 0:
                control.close()
                with suppress(BaseException):
                    _work(connection, map_window(window.fileno()), process, settings.max_pixels)
                os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), Settings(*json.loads(sys.argv[2])))
    os._exit(0)  # Tearing PyTorch down takes seconds.
