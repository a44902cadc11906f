"""Long prompts and middling batches on Llama's shape, for this server or any other.

.venv/bin/python -m benchmarks.h100.loads --save FOLDER    # the shape, for a peer to serve
.venv/bin/python -m benchmarks.h100.loads --url URL        # the same work against that peer
"""

import argparse
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import save_model
from benchmarks.h100.served import PRECISIONS, run, serve, throughput
from tgi_trtllm._bench.result import BenchResult

_LONG = 100_000


def measure_loads(precision: str, model: Path) -> Iterator[Figure]:
    with serve(model, *PRECISIONS[precision]) as (server, _):
        yield from loads(precision, server.url)


def loads(name: str, url: str) -> Iterator[Figure]:
    for streams in (8, 32, 128):
        yield throughput(name, run(url, (1024, 256), streams))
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
    options = parser.parse_args()
    if options.save:
        save_model(options.save)
        return
    for figure in loads("peer", options.url):
        print(figure, flush=True)


if __name__ == "__main__":
    main()
