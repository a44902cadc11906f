"""The loads on Llama's shape that are compared with a peer, for this server or any other.

.venv/bin/python -m benchmarks.h100.loads --save FOLDER            # the shape, for a peer to serve
.venv/bin/python -m benchmarks.h100.loads --url URL [LOAD ...]     # the work against that peer
"""

import argparse
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import VOCAB_SIZE, save_model
from benchmarks.h100.served import PRECISIONS, TOP_P, run, serve, throughput
from tgi_trtllm._bench.result import BenchResult
from tgi_trtllm._bench.workload import Workload

_LONG = 100_000


def measure_loads(precision: str, model: Path) -> Iterator[Figure]:
    with serve(model, *PRECISIONS[precision]) as (server, _):
        for name in COMPARED[precision]:
            yield from LOADS[name](precision, server.url)


def measure_conversations(model: Path) -> Iterator[Figure]:
    """With a host tier that holds them all."""
    with serve(model, "--host-cache-gib", "76") as (server, seconds):
        yield Figure("bf16, host tier, start to first token", seconds, "s")
        yield from conversations("bf16, host tier", server.url)


def short(name: str, url: str) -> Iterator[Figure]:
    for label, options in {name: {}, f"{name}, top-p": TOP_P}.items():
        yield throughput(label, run(url, (128, 128), 3, concurrency=1, **options))
        yield throughput(label, run(url, (128, 128), 256, **options))


def saturated(name: str, url: str) -> Iterator[Figure]:
    yield throughput(name, run(url, (128, 128), 4096))
    yield throughput(name, run(url, (2048, 128), 400))
    yield throughput(name, run(url, (1000, 1000), 768))


def streams(name: str, url: str) -> Iterator[Figure]:
    for count in (8, 32, 128):
        yield throughput(name, run(url, (1024, 256), count))


def conversations(name: str, url: str) -> Iterator[Figure]:
    """They grow to 605,000 tokens of their own, a third more than an H100 caches in bf16."""
    options = {"concurrency": 96, "turns": 4, "system_tokens": 2000, "pause": 2.0}
    yield throughput(f"{name}, conversations of 4 turns", run(url, (1500, 100), 384, **options))


def long_prompts(name: str, url: str) -> Iterator[Figure]:
    yield _first_token(f"{name}, first token of 32,000", run(url, (32_000, 1), 1))
    alone = run(url, (_LONG, 64), 1)
    yield _first_token(f"{name}, first token of {_LONG:,}", alone)
    if alone.per_token_ms:
        yield Figure(f"{name}, a token after {_LONG:,}", alone.per_token_ms.mean, "ms")
    # `run` would first wait for an untimed request of its own.
    with ThreadPoolExecutor(1) as thread:
        ahead = thread.submit(_one_token_ms, url, alone.model, _prompt(_LONG))
        time.sleep(1)
        behind = _one_token_ms(url, alone.model, _prompt(16))
    ahead.result()
    yield Figure(f"{name}, first token of 16, sent 1 s after {_LONG:,}", behind, "ms")


def _prompt(tokens: int) -> list[int]:
    return random.choices(range(1000, VOCAB_SIZE - 1), k=tokens)


def _one_token_ms(url: str, model: str, prompt: list[int]) -> float:
    body = Workload(output_tokens=1).body(model, prompt)
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        started = time.perf_counter()
        http.post("/v1/completions", json=body).raise_for_status()
        return 1000 * (time.perf_counter() - started)


def _first_token(name: str, result: BenchResult) -> Figure:
    return Figure(name, result.first_token_ms.mean if result.first_token_ms else 0, "ms")


LOADS = {load.__name__: load for load in (short, streams, long_prompts, saturated, conversations)}
COMPARED = {
    "bf16": ("short", "streams", "long_prompts", "conversations"),
    "FP8": ("short", "streams", "long_prompts", "saturated"),
}
"""The loads of each precision in docs/performance.md."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--save", type=Path, metavar="FOLDER")
    choice.add_argument("--url")
    parser.add_argument("loads", nargs="*", metavar="LOAD", help=f"of {', '.join(LOADS)}")
    options = parser.parse_args()
    if unknown := set(options.loads) - set(LOADS):
        parser.error(f"no such load: {', '.join(unknown)}")
    if options.save:
        save_model(options.save)
        return
    for name in options.loads or LOADS:
        for figure in LOADS[name]("peer", options.url):
            print(figure, flush=True)


if __name__ == "__main__":
    main()
