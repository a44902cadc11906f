"""What drafting and verifying cost. Random weights say nothing about how many drafts are right."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import save_draft
from benchmarks.h100.served import FP8, run, serve, throughput
from tests.support.server import Server

_STEPS = 100
_DRAFTS = 3


def measure_step_cost(model: Path) -> Iterator[Figure]:
    """In process, because a server would back off from drafts that are all wrong."""
    from tgi_trtllm._contract import Request
    from tgi_trtllm._embedded.engine import Engine
    from tgi_trtllm._options import BackendOptions

    def step_ms(options: BackendOptions) -> float:
        engine = Engine.load(model, options, draft_schedule=(True,))
        engine.add(Request(1, range(1000, 1128), 4096))
        for _ in range(10):
            engine.step()
        started = time.perf_counter()
        for _ in range(_STEPS):
            engine.step()
        return (time.perf_counter() - started) / _STEPS * 1000

    # Small caches, so that the engines fit beside each other.
    bf16 = BackendOptions(random_weights=True, max_batch_total_tokens=8192, max_batch_size=8)
    fp8 = replace(bf16, quantize="fp8", kv_cache_dtype="fp8")
    drafts = {"EAGLE-3": save_draft(model.parent / "draft"), "n-gram": None}
    for precision, options in {"bf16": bf16, "FP8": fp8}.items():
        plain = step_ms(options)
        yield Figure(f"{precision}, one stream, a plain step", plain, "ms")
        for name, draft in drafts.items():
            cost = step_ms(replace(options, speculate=_DRAFTS, draft_model=draft))
            label = f"{precision}, one stream, a step with {_DRAFTS} {name} drafts"
            yield Figure(label, cost, "ms", f"{cost / plain:.2f} plain steps")


def measure_backing_off(model: Path) -> Iterator[Figure]:
    """A random draft is useless, so this shows what is lost when speculation cannot pay."""
    draft = save_draft(model.parent / "draft")
    drafting = "--speculate", str(_DRAFTS), "--draft-model-id", str(draft)
    for precision, flags in {"bf16": (), "FP8": FP8}.items():
        with serve(model, *flags) as (server, _):
            plain = list(_loads(server, precision))
        with serve(model, *flags, *drafting) as (server, _):
            drafted = list(_loads(server, f"{precision}, useless draft"))
        for baseline, figure in zip(plain, drafted, strict=True):
            change = figure.value / baseline.value - 1
            yield figure._replace(note=f"{change:+.1%} on plain decoding's {baseline.value:,.0f}")


def _loads(server: Server, name: str) -> Iterator[Figure]:
    yield throughput(name, run(server.url, (128, 128), 4, concurrency=1))
    yield throughput(name, run(server.url, (128, 128), 32, concurrency=8))
    yield throughput(name, run(server.url, (128, 128), 4096))
