"""A long conversation that has left the GPU: restored from host memory, against computed again."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

from benchmarks.h100.figure import Figure
from tgi_trtllm._contract import Request
from tgi_trtllm._options import BackendOptions

if TYPE_CHECKING:
    from tgi_trtllm._embedded.engine import Engine

_TOKENS, _CACHE_TOKENS = 32_000, 33_280
_ids = count(1)


def measure_host_cache(model: Path) -> Iterator[Figure]:
    """In process. The GPU's cache holds one conversation, so each evicts the other."""
    from tgi_trtllm._embedded.engine import Engine
    from tgi_trtllm._embedded.warm_up import warm_up

    bf16 = BackendOptions(
        random_weights=True, max_batch_total_tokens=_CACHE_TOKENS, host_cache_gib=10
    )
    fp8 = replace(bf16, quantize="fp8", kv_cache_dtype="fp8")
    one, other = range(_TOKENS), range(1, _TOKENS + 1)
    for precision, options in {"bf16": bf16, "FP8": fp8}.items():
        engine = Engine.load(model, options)
        warm_up(engine)
        gc.freeze()
        computed, _ = _first_token_ms(engine, one)
        _first_token_ms(engine, other)
        restored, _ = _first_token_ms(engine, one)
        name, tokens = f"{precision}, first token of {_TOKENS:,}", engine.stats.host_tokens_restored
        yield Figure(f"{name}, computed", computed, "ms", "while it is copied to the host")
        note = f"{computed / restored:.1f} times sooner, with {tokens:,} tokens from the host"
        yield Figure(f"{name}, restored", restored, "ms", note)

        engine.add(Request(next(_ids), [7] * 16, 1000))
        for _ in range(10):
            engine.step()
        _, steps = _first_token_ms(engine, other)
        # The last steps compute the prompt's end.
        name, note = (
            f"{precision}, a stream's longest step meanwhile",
            f"median {median(steps):.1f}",
        )
        yield Figure(name, max(steps[:-2] or steps), "ms", note)


def _first_token_ms(engine: "Engine", prompt: range) -> tuple[float, list[float]]:
    """With the time of each step until then."""
    times = [time.perf_counter()]
    engine.add(Request(id := next(_ids), prompt, 1))
    updates = []
    while not updates:
        updates = [update for update in engine.step().updates if update.id == id]
        times.append(time.perf_counter())
    if updates[0].end == "failed":
        raise RuntimeError(updates[0].error)
    return 1000 * (times[-1] - times[0]), [1000 * (end - start) for start, end in pairwise(times)]
