"""The loads on Llama's shape that are compared with a peer, for this server or any other.

.venv/bin/python -m benchmarks.h100.loads --save FOLDER            # the shape, for a peer to serve
.venv/bin/python -m benchmarks.h100.loads --url URL [LOAD ...]     # the work against that peer
"""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import save_model
from benchmarks.h100.served import PRECISIONS, TOP_P, run, saturated, serve, throughput
from tgi_trtllm._bench.result import BenchResult

_LONG = 100_000


def measure_loads(precision: str, model: Path) -> Iterator[Figure]:
    with serve(model, *PRECISIONS[precision]) as (server, _):
        yield from streams(precision, server.url)
        yield from long_prompts(precision, server.url)


def measure_conversations(model: Path) -> Iterator[Figure]:
    for name, flags in {"bf16": (), "bf16, host tier": ("--host-cache-gib", "48")}.items():
        with serve(model, *flags) as (server, _):
            yield from conversations(name, server.url)


def short(name: str, url: str) -> Iterator[Figure]:
    for label, options in {name: {}, f"{name}, top-p": TOP_P}.items():
        yield throughput(label, run(url, (128, 128), 6, concurrency=1, **options))
        yield throughput(label, run(url, (128, 128), 4096, **options))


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
    with ThreadPoolExecutor(1) as thread:
        ahead = thread.submit(run, url, (_LONG, 1), 1)
        time.sleep(1)
        behind = run(url, (16, 1), 1)
    ahead.result()
    yield _first_token(f"{name}, first token of 16, sent 1 s after {_LONG:,}", behind)


def _first_token(name: str, result: BenchResult) -> Figure:
    return Figure(name, result.first_token_ms.mean if result.first_token_ms else 0, "ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--save", type=Path, metavar="FOLDER")
    choice.add_argument("--url")
    loads = {
        load.__name__: load for load in (short, streams, saturated, long_prompts, conversations)
    }
    parser.add_argument("loads", nargs="*", metavar="LOAD", help=f"of {', '.join(loads)}")
    options = parser.parse_args()
    if unknown := set(options.loads) - set(loads):
        parser.error(f"no such load: {', '.join(unknown)}")
    if options.save:
        save_model(options.save)
        return
    for name in options.loads or loads:
        for figure in loads[name]("peer", options.url):
            print(figure, flush=True)


if __name__ == "__main__":
    main()
