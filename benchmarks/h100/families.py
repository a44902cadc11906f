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
from benchmarks.h100.shapes import SHAPES
from tgi_trtllm._bench.workload import Workload

# Streams, tokens in and out, and requests.
_LOADS = (1, (128, 128), 4), (8, (1024, 256), 8), (32, (1024, 256), 32), (256, (1024, 256), 256)


def measure_family(name: str, llama: Path) -> Iterator[Figure]:
    shape = SHAPES[name]
    config = {"eos_token_id": shape["vocab_size"] - 1, "torch_dtype": "bfloat16"} | shape
    model = save_model(llama.parent / name, config)
    with serve(model) as (server, seconds):
        yield Figure(f"{name}, start to first token, cold kernel cache", seconds, "s")
        for streams, lengths, requests in _LOADS:
            yield throughput(name, run(server.url, lengths, requests, concurrency=streams))
        if name == "gpt-oss-20b":
            yield throughput(name, run(server.url, (1000, 1000), 1000))
    if experts := shape.get("num_experts") or shape.get("num_local_experts"):
        yield from _distinct_experts(name, model, experts)


def _distinct_experts(name: str, model: Path, experts: int) -> Iterator[Figure]:
    """In process and without graphs, where the host can look at each layer's routing."""
    from tgi_trtllm._contract import Request
    from tgi_trtllm._embedded.engine import Engine
    from tgi_trtllm._embedded.kernels.moe import route
    from tgi_trtllm._options import BackendOptions

    counts: dict[int, list[int]] = {}
    top_k = SHAPES[name].get("top_k_experts") or SHAPES[name]["num_experts_per_tok"]

    def counting(*args: Any, **kwargs: Any) -> Any:
        routing = route(*args, **kwargs)
        chosen = routing.experts[:, :top_k]  # Without a shared expert.
        counts.setdefault(len(chosen), []).append(len(chosen.unique()))
        return routing

    options = BackendOptions(random_weights=True, cuda_graphs=False, max_batch_total_tokens=49_152)
    engine = Engine.load(model, options)
    for streams, (length, _), _ in _LOADS[1:3]:
        counts.clear()
        for id, prompt in enumerate(Workload(length, requests=streams).prompts(0)):
            engine.add(Request(id, prompt, 32))
        with patch("tgi_trtllm._embedded.layers.moe.route", counting):
            while engine.busy:
                engine.step()
        even = experts * (1 - (1 - top_k / experts) ** streams)
        label = f"{name}, distinct experts of a layer, decode of {streams} tokens"
        yield Figure(label, mean(counts[streams]), "experts", f"even routing has {even:.1f}")
