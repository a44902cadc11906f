"""What a client measures through HTTP, with every token streamed."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import VOCAB_SIZE
from tests.support.server import Server
from tgi_trtllm._bench.result import BenchResult
from tgi_trtllm._bench.run import measure
from tgi_trtllm._bench.workload import Workload

FP8 = ("--quantize", "fp8", "--kv-cache-dtype", "fp8")
PRECISIONS = {"bf16": (), "FP8": FP8}
TOP_P = {"temperature": 0.8, "top_p": 0.9}
CURVE = (1, 4, 16, 64, 256, 1024)


@contextmanager
def serve(model: Path, *flags: str) -> Iterator[tuple[Server, float]]:
    """The server, and the seconds from starting its process to its first token."""
    started = time.perf_counter()
    with Server("--model-id", model, "--random-weights", "--backend", "embedded", *flags) as server:
        body = {"prompt": [1000] * 128, "max_tokens": 1}
        server.http.post("/v1/completions", json=body).raise_for_status()
        yield server, time.perf_counter() - started


def run(url: str, lengths: tuple[int, int], requests: int, **options: Any) -> BenchResult:
    """All requests are sent at once, unless `concurrency` says otherwise."""
    options = {"concurrency": requests, "vocab_size": VOCAB_SIZE - 1} | options
    return measure(url, Workload(*lengths, requests=requests, **options))


def throughput(name: str, result: BenchResult) -> Figure:
    work = result.workload
    streams = "one stream" if work.concurrency == 1 else f"{work.concurrency:,} at once"
    note = f"{result.requests:,} requests"
    if result.first_token_ms and result.per_token_ms and result.gap_ms:
        note += f", first token {result.first_token_ms.p50:,.0f} ms"
        note += f", {result.per_token_ms.p50:.2f} ms a token"
        note += f", longest gap {result.gap_ms.max:,.0f} ms"
    label = f"{name}, {streams}, {work.input_tokens}/{work.output_tokens}"
    return Figure(label, result.output_tokens_per_second, "tokens/s", note)


def measure_bf16(model: Path) -> Iterator[Figure]:
    with serve(model) as (server, seconds):
        yield Figure("bf16, start to first token, cold kernel cache", seconds, "s")
        yield throughput("bf16", run(server.url, (128, 128), 6, concurrency=1))
        yield throughput("bf16", run(server.url, (128, 128), 4096))


def measure_fp8(model: Path) -> Iterator[Figure]:
    with serve(model, *FP8) as (server, seconds):
        yield Figure("FP8, start to first token, cold kernel cache", seconds, "s")
        yield throughput("FP8", run(server.url, (128, 128), 6, concurrency=1))
        yield throughput("FP8, top-p", run(server.url, (128, 128), 6, concurrency=1, **TOP_P))
        yield from _repeated_prefix(server)
        yield _stall(server)
        yield throughput("FP8", run(server.url, (128, 128), 4096))
        yield throughput("FP8, top-p", run(server.url, (128, 128), 4096, **TOP_P))


def measure_curve(model: Path, plot_file: Path) -> Iterator[Figure]:
    from tgi_trtllm._bench.report import plot

    with serve(model, *FP8, "--served-model-name", "Llama-3.1-8B's shape in FP8") as (server, _):
        results = [
            run(server.url, (128, 128), 2 * streams, concurrency=streams) for streams in CURVE
        ]
    plot(results, plot_file)
    return (throughput("FP8", result) for result in results)


def _repeated_prefix(server: Server) -> Iterator[Figure]:
    firsts, repeats = [], []
    for seed in range(3):
        for times in (firsts, repeats):
            result = run(server.url, (8000, 1), 1, seed=seed)
            times.append(result.seconds * 1000)
    yield Figure("FP8, first token of 8,000 new tokens", sorted(firsts)[1], "ms", "median of 3")
    yield Figure(
        "FP8, first token of the same 8,000 again", sorted(repeats)[1], "ms", "median of 3"
    )


def _stall(server: Server) -> Figure:
    """Long prompts arrive, one at a time, for as long as the streams run."""
    with ThreadPoolExecutor(1) as thread:
        streams, prompts = thread.submit(run, server.url, (128, 640), 64), 0
        time.sleep(1)
        while not streams.done():
            run(server.url, (8000, 1), 1)
            prompts += 1
    gaps = streams.result().gap_ms
    name = "FP8, longest gap of 64 streams beside 8,000-token prompts"
    return Figure(name, gaps.max if gaps else 0, "ms", f"{prompts} prompts")
