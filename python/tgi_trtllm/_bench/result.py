"""The figures of one run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from math import inf

import numpy as np

from tgi_trtllm._bench.worker import Timings
from tgi_trtllm._bench.workload import Workload


@dataclass(frozen=True)
class Milliseconds:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, parts: Iterable[Sequence[float]]) -> "Milliseconds | None":
        values = np.concatenate([np.asarray(part, dtype=np.float64) for part in parts]) * 1000
        if not values.size:
            return None
        return cls(float(values.mean()), *np.percentile(values, [50, 90, 99, 100]).tolist())


@dataclass(frozen=True)
class BenchResult:
    model: str
    workload: Workload
    requests: int
    seconds: float
    """From the first request to the end of the last answer."""
    input_tokens: int
    cached_input_tokens: int
    output_tokens: int
    events: int
    """Events that held tokens: as many as `output_tokens` when each is streamed alone."""
    reads: int
    """Reads from a socket that brought those events: fewer than `events` if some came together."""
    output_tokens_per_second: float
    requests_per_second: float
    good_requests: int | None
    """Those that kept the workload's limits on latency, if it has any."""
    good_requests_per_second: float | None
    """Goodput."""
    first_token_ms: Milliseconds | None
    """TTFT."""
    per_token_ms: Milliseconds | None
    """TPOT: each request's mean time for a token after its first."""
    gap_ms: Milliseconds | None
    """ITL: the times between two events of a stream. `max` is the longest stall."""
    latency_ms: Milliseconds | None
    workers: int
    client_cpu_seconds: float
    client_load: float
    """The share of a core that the busiest worker used. Near 1, the client set the pace."""

    @classmethod
    def of(cls, model: str, workload: Workload, workers: Sequence[Timings]) -> "BenchResult":
        seconds = max(w.end for w in workers) - min(w.start for w in workers)
        requests = sum(len(w.latency) for w in workers)
        output_tokens = requests * workload.output_tokens
        good = _good_requests(workload, workers)
        return cls(
            model=model,
            workload=workload,
            requests=requests,
            seconds=seconds,
            input_tokens=sum(w.input_tokens for w in workers),
            cached_input_tokens=sum(w.cached_tokens for w in workers),
            output_tokens=output_tokens,
            events=sum(w.events for w in workers),
            reads=sum(w.reads for w in workers),
            output_tokens_per_second=output_tokens / seconds,
            requests_per_second=requests / seconds,
            good_requests=good,
            good_requests_per_second=None if good is None else good / seconds,
            first_token_ms=Milliseconds.of(w.first_token for w in workers),
            per_token_ms=Milliseconds.of(w.per_token for w in workers),
            gap_ms=Milliseconds.of(w.gaps for w in workers),
            latency_ms=Milliseconds.of(w.latency for w in workers),
            workers=len(workers),
            client_cpu_seconds=sum(w.cpu_seconds for w in workers),
            client_load=max(w.cpu_seconds for w in workers) / seconds,
        )


def _good_requests(workload: Workload, workers: Sequence[Timings]) -> int | None:
    limits = (workload.max_first_token_ms, workload.max_per_token_ms)
    if limits == (None, None):
        return None
    first_limit, per_token_limit = (inf if ms is None else ms / 1000 for ms in limits)
    return sum(
        first <= first_limit and per_token <= per_token_limit
        for worker in workers
        for first, per_token in zip_longest(worker.first_token, worker.per_token, fillvalue=0.0)
    )
