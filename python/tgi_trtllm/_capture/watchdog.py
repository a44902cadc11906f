"""Runs a model on a thread of its own, so that a step that hangs cannot hang the capture."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from tgi_trtllm._backends.hidden_states import HiddenStateReader, Prompt, Step
from tgi_trtllm._offline.events import EngineStopped

_T = TypeVar("_T")
_CLOSE_SECONDS = 60
_CLOSE_SECONDS_IF_HUNG = 4


class WatchedReader:
    """A `HiddenStateReader`. It loads on that thread too, as each thread has its CUDA device."""

    def __init__(self, load: Callable[[], HiddenStateReader], seconds: float) -> None:
        """`seconds` is the time that one step may take, or 0 for any."""
        self._seconds, self._hung = seconds, False
        self._thread = _DaemonThread()
        try:
            self._reader = self._thread.submit(load).result()
        except BaseException:
            self._thread.stop()
            raise
        self.max_tokens, self.vocab_size = self._reader.max_tokens, self._reader.vocab_size

    def read(self, prompts: Iterable[Prompt]) -> Iterator[Step]:
        next_step = partial(next, self._reader.read(prompts), None)
        while (step := self._watch(next_step)) is not None:
            yield step

    def close(self) -> None:
        if self._hung:
            # The backend may have processes to end, which its own thread can no longer do.
            self._thread.stop()
            self._thread = _DaemonThread()
        closed = self._thread.submit(self._reader.close)
        self._thread.stop(_CLOSE_SECONDS_IF_HUNG if self._hung else _CLOSE_SECONDS)
        if closed.done() and not self._hung:
            closed.result()

    def _watch(self, call: Callable[[], _T]) -> _T:
        future = self._thread.submit(call)
        if wait([future], self._seconds or None).not_done:
            self._hung = True
            raise EngineStopped(
                f"The backend has work and finished no step in {self._seconds:g} s "
                "(--watchdog-timeout)."
            )
        return future.result()


class _DaemonThread:
    """Unlike a `ThreadPoolExecutor`'s threads, it does not keep Python from exiting."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="backend", daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        self._calls.put((call, future))
        return future

    def stop(self, seconds: float = 0) -> None:
        """Waits so long for the calls that were submitted."""
        self._calls.put(None)
        self._thread.join(seconds)

    def _run(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
