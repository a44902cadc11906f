"""Spreads a workload over worker processes, and gathers their timings."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import IO, cast

from tgi_trtllm._bench.answer import RequestFailed
from tgi_trtllm._bench.conversations import conversations
from tgi_trtllm._bench.result import BenchResult
from tgi_trtllm._bench.target import Target
from tgi_trtllm._bench.worker import Connected, Timings, WorkerLoad
from tgi_trtllm._bench.workload import Workload
from tgi_trtllm._errors import UserError

_STREAMS_FOR_A_WORKER = 32
_MOST_WORKERS = 6


def measure(
    url: str,
    workload: Workload,
    *,
    model: str | None = None,
    api_key: str | None = None,
    workers: int | None = None,
    timeout: float = 600,
    on_progress: Callable[[int], object] = lambda finished: None,
) -> BenchResult:
    """Raises UserError as soon as a request fails, comes back short or is silent for `timeout`."""
    target = Target(url, model, api_key, timeout)
    template_tokens = target.warm_up(workload)
    planned = list(conversations(workload, target, template_tokens))
    streams = min(workload.concurrency, len(planned))
    count = min(workers or _default_workers(streams), streams)
    loads = [
        WorkerLoad(
            host=target.url.host,
            port=target.port,
            tls=target.tls,
            # Round-robin over the streams, so that all workers finish together.
            conversations=[c for n, c in enumerate(planned) if n % streams % count == worker],
            streams=len(range(worker, streams, count)),
            output_tokens=workload.output_tokens,
            timeout=timeout,
        )
        for worker in range(count)
    ]
    try:
        return BenchResult.of(target.model, workload, _run(loads, on_progress))
    except RequestFailed as error:
        raise UserError(f"A request failed, so there is no result: {error}") from None


def _default_workers(streams: int) -> int:
    """Leaves half of the cores to a server on the same machine."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min(streams // _STREAMS_FOR_A_WORKER, cores // 2, _MOST_WORKERS))


def _run(loads: Sequence[WorkerLoad], on_progress: Callable[[int], object]) -> list[Timings]:
    workers = [_WorkerProcess() for _ in loads]
    with ThreadPoolExecutor(len(loads)) as readers:
        try:
            for worker, load in zip(workers, loads, strict=True):
                worker.send(pickle.dumps(load))
            for worker in workers:
                worker.read_until(Connected)
            for worker in workers:
                worker.send(b"\n")

            def report() -> None:
                on_progress(sum(worker.finished for worker in workers))

            futures = [readers.submit(worker.read_until, Timings, report) for worker in workers]
            return [cast(Timings, future.result()) for future in as_completed(futures)]
        finally:
            for worker in workers:
                worker.stop()


class _WorkerProcess:
    """Unlike `multiprocessing`, this neither forks the caller nor imports its script again."""

    def __init__(self) -> None:
        self.finished = 0
        self._process = subprocess.Popen(
            [sys.executable, "-c", "from tgi_trtllm._bench.worker import main; main()"],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        self._input = cast(IO[bytes], self._process.stdin)
        self._output = cast(IO[bytes], self._process.stdout)

    def send(self, data: bytes) -> None:
        self._input.write(data)
        self._input.flush()

    def read_until(self, kind: type, on_progress: Callable[[], None] = lambda: None) -> object:
        while True:
            try:
                message = pickle.load(self._output)
            except (EOFError, pickle.UnpicklingError):
                raise RequestFailed("a worker of the benchmark died") from None
            if isinstance(message, kind):
                return message
            if isinstance(message, RequestFailed):
                raise message
            self.finished = message
            on_progress()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._input.close()
        self._output.close()
