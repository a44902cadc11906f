"""Other families than Llama, and quantized checkpoints.

With experts, a step's time goes into reading those that its tokens chose, so the figures also say
how many those are.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import save_model
from benchmarks.h100.served import run, serve, throughput
from benchmarks.h100.shapes import config_of, experts_of
from tgi_trtllm._bench.workload import Workload

# Streams, tokens in and out, and requests.
LOADS = (1, (128, 128), 4), *((n, (1024, 256), n) for n in (4, 8, 16, 32, 64, 128, 256))
_SATURATED = 1000, (1000, 1000), 1000
COUNTED_PROMPT_TOKENS = 32_000
"""Of all streams together. Many streams get shorter prompts, so that all decode in one step."""


def measure_family(name: str, llama: Path) -> Iterator[Figure]:
    model, experts = save_model(llama.parent / name, config_of(name)), experts_of(name)
    batched: dict[int, Figure] = {}
    try:
        with serve(model) as (server, seconds):
            yield Figure(f"{name}, start to first token, cold kernel cache", seconds, "s")
            for streams, lengths, requests in (*LOADS, *[_SATURATED] * (name == "gpt-oss-20b")):
                figure = throughput(name, run(server.url, lengths, requests, concurrency=streams))
                if experts and streams > 1:
                    batched[streams] = figure
                else:
                    yield figure
        if experts:
            for streams, note in _distinct_experts(model, list(batched), *experts):
                batched[streams] = batched[streams]._replace(
                    note=f"{batched[streams].note}; {note}"
                )
    finally:
        yield from batched.values()


def _distinct_experts(
    model: Path, batches: list[int], experts: int, top_k: int
) -> Iterator[tuple[int, str]]:
    """In process and without graphs, where the host can look at each layer's routing."""
    from tgi_trtllm._contract import Request
    from tgi_trtllm._embedded.engine import Engine
    from tgi_trtllm._embedded.kernels.moe import route
    from tgi_trtllm._options import BackendOptions

    counts: dict[int, list[int]] = {}

    def counting(*args: Any, **kwargs: Any) -> Any:
        routing = route(*args, **kwargs)
        chosen = routing.experts[:, :top_k]  # Without a shared expert.
        counts.setdefault(len(chosen), []).append(len(chosen.unique()))
        return routing

    options = BackendOptions(
        random_weights=True,
        cuda_graphs=False,
        prefix_caching=False,
        max_batch_size=max(batches),
        max_batch_total_tokens=65_536,
    )
    engine = Engine.load(model, options)
    for streams in batches:
        counts.clear()
        length = min(COUNTED_PROMPT_TOKENS // streams, 1024)
        for id, prompt in enumerate(Workload(length, requests=streams).prompts(0)):
            engine.add(Request(id, prompt, 24))
        with patch("tgi_trtllm._embedded.layers.moe.route", counting):
            while engine.busy:
                engine.step()
        tokens = max(size for size in counts if size <= streams)
        even = experts * (1 - (1 - top_k / experts) ** tokens)
        read = f"{mean(counts[tokens]):.1f} of a layer's {experts} experts"
        yield streams, f"a step of {tokens} tokens reads {read} (even routing: {even:.1f})"
