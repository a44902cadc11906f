"""The processes that decode and process images. In threads they would take the GIL from the
backend, and a decoder's crash would end the server."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tgi_trtllm._errors import UserError
from tgi_trtllm._images.wire import Arrays, Window, map_window, new_window, receive, send

IMAGE_SECONDS = 60
_ENVIRONMENT = {
    # Thread pools do not survive a fork.
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # The threads that a worker starts later would otherwise spin between tasks.
    "OMP_WAIT_POLICY": "passive",
    # glibc then keeps one image's memory for the next, which would fault in each page again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
}


class Settings(NamedTuple):
    model_type: str
    folder: str
    tokenizer_folder: str
    processor_kwargs: dict[str, Any]
    token_id: int
    max_pixels: int
    wants_pixels: bool
    """For a backend that runs the processor again: `inputs` is only `pixels`, in RGB."""


@dataclass(frozen=True)
class Processed:
    digest: bytes
    inputs: Arrays
    expansion: str
    """The text that takes its placeholder's place."""
    tokens: int
    """How often that holds the image token."""
    pixels: int


class _Worker(NamedTuple):
    connection: socket.socket
    window: Window


class Workers:
    """Starts the helper, and does not wait for it. Each caller of `process` gets a worker."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._last_bytes = 0
        """The next image is likely to have that size too."""
        self._start()

    def wait(self) -> str | None:
        """Call once. Says why the processor cannot be loaded, if it cannot."""
        try:
            fault: str | None = receive(self._control)[0]
        except (OSError, EOFError):
            return f"its process ended with status {self._helper.wait()}"
        return fault

    def process(self, file: bytes, digest: bytes) -> Processed:
        """An error reads on from "an image that"."""
        # A worker that was killed while idle says nothing about this image.
        for connect in (self._idle_or_new, self._fork):
            connection, window = worker = connect()
            try:
                send(connection, None, {"file": np.frombuffer(file, np.uint8)}, window)
                facts, inputs = receive(connection, window, self._last_bytes)
            except ConnectionError:
                connection.close()
                continue
            except EOFError:
                connection.close()
                break
            self._idle.put(worker)
            if "fault" in facts:
                raise UserError(facts["fault"])
            self._last_bytes = sum(array.nbytes for array in inputs.values())
            return Processed(digest, inputs, **facts)
        raise UserError(f"crashed its decoder, or took it more than {IMAGE_SECONDS} seconds")

    def close(self) -> None:
        self._closed = True
        self._stop()
        with suppress(queue.Empty):
            while True:
                self._idle.get_nowait().connection.close()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), json.dumps(self._settings)]
            self._helper = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.helper", *arguments],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _stop(self) -> None:
        if self._helper.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._helper.pid, signal.SIGKILL)
            self._helper.wait()
        self._control.close()

    def _idle_or_new(self) -> _Worker:
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return self._fork()

    def _fork(self) -> _Worker:
        with self._lock:
            if self._closed:
                raise RuntimeError("the server is shutting down")
            if self._helper.poll() is not None:
                self._stop()
                self._start()
                if fault := self.wait():
                    raise RuntimeError(f"the image processor did not start again: {fault}")
            ours, theirs = socket.socketpair()
            with theirs, new_window() as window:
                socket.send_fds(self._control, [b"."], [theirs.fileno(), window])
                return _Worker(ours, map_window(window))
