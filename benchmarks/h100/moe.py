"""A mixture of experts with Qwen3-30B-A3B's shape.

A step's time goes into reading the experts that its tokens chose, so each figure says how many
those are.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import save_model
from benchmarks.h100.served import run, serve, throughput
from tgi_trtllm._bench.workload import Workload

_EXPERTS, _TOP_K = 128, 8
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": _EXPERTS,
    "num_experts_per_tok": _TOP_K,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "eos_token_id": 151_935,
    "torch_dtype": "bfloat16",
}
# Streams, tokens in and out, and requests.
_LOADS = (1, (128, 128), 4), (8, (1024, 256), 8), (32, (1024, 256), 32), (256, (1024, 256), 256)


def measure_moe(model: Path) -> Iterator[Figure]:
    model = save_model(model.parent / "moe", CONFIG)
    with serve(model) as (server, seconds):
        yield Figure("MoE, start to first token, cold kernel cache", seconds, "s")
        for streams, lengths, requests in _LOADS:
            yield throughput("MoE", run(server, lengths, requests, concurrency=streams))
    yield from _distinct_experts(model)


def _distinct_experts(model: Path) -> Iterator[Figure]:
    """In process and without graphs, where the host can look at each layer's routing."""
    from tgi_trtllm._contract import Request
    from tgi_trtllm._embedded.engine import Engine
    from tgi_trtllm._embedded.kernels.moe import route
    from tgi_trtllm._options import BackendOptions

    counts: dict[int, list[int]] = {}

    def counting(*args: Any, **kwargs: Any) -> Any:
        routing = route(*args, **kwargs)
        counts.setdefault(len(routing.experts), []).append(len(routing.experts.unique()))
        return routing

    options = BackendOptions(random_weights=True, cuda_graphs=False, max_batch_total_tokens=65_536)
    engine = Engine.load(model, options)
    for streams, (length, _), _ in _LOADS[:3]:
        counts.clear()
        for id, prompt in enumerate(Workload(length, requests=streams).prompts(0)):
            engine.add(Request(id, prompt, 32))
        with patch("tgi_trtllm._embedded.layers.moe.route", counting):
            while engine.busy:
                engine.step()
        tokens, step = (length, "prefill") if streams == 1 else (streams, "decode")
        even = _EXPERTS * (1 - (1 - _TOP_K / _EXPERTS) ** tokens)
        name = f"MoE, distinct experts of a layer, {step} of {tokens} tokens"
        yield Figure(name, mean(counts[tokens]), "experts", f"even routing has {even:.1f}")
