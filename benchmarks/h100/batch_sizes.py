"""The matmuls and norms of Llama's layers in 4 bits, against bf16, at every size of batch.

Attention is left out. It is the same for both, and would only bring them closer.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import CONFIG

if TYPE_CHECKING:
    import torch

_TOKENS = 1, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 1024, 1536, 2048, 4096
_FORMATS = {"bf16": None, "int4": (1, 128), "nvfp4": (1, 16)}
_LAYERS, _ROUNDS = 4, 15


def measure_batch_sizes(_: Path) -> Iterator[Figure]:
    """The formats take turns, since the GPU's clock follows its recent power."""
    models = {name: _layers(name) for name in _FORMATS}
    for tokens in _TOKENS:
        graphs = {name: _record(model, tokens) for name, model in models.items()}
        rounds = [[_microseconds(graph) for graph in graphs.values()] for _ in range(_ROUNDS)]
        bf16, *others = (median(times) / _LAYERS for times in zip(*rounds, strict=True))
        shares = zip(list(_FORMATS)[1:], others, strict=True)
        note = ", ".join(f"{name} {time / bf16:.0%}" for name, time in shares)
        yield Figure(f"A layer without attention, {tokens:,} tokens, bf16", bf16, "µs", note)


def _layers(name: str) -> Callable[[int], None]:
    import torch

    from tests.gpu.compare import block_scaled
    from tests.gpu.conftest import Bench
    from tgi_trtllm._embedded.kernels.dispatch import Gpu
    from tgi_trtllm._embedded.kernels.operands import Norm, Normed, Residual
    from tgi_trtllm._embedded.layers.mlp import DenseMlp
    from tgi_trtllm._embedded.weights.formats.dense import DenseLinear
    from tgi_trtllm._embedded.weights.formats.scaled import BlockScaledLinear

    gpu, block = Gpu.of(torch.device("cuda", 0)), _FORMATS[name]
    bench = Bench(gpu, gpu.device, torch.float16 if name == "int4" else torch.bfloat16)

    def linear(*shape: int) -> Any:
        if block:
            return BlockScaledLinear(block_scaled(bench, shape, name, block), None)
        return DenseLinear(bench.random(*shape, scale=shape[1] ** -0.5))

    hidden, inner = CONFIG["hidden_size"], CONFIG["intermediate_size"]
    keys = hidden // CONFIG["num_attention_heads"] * CONFIG["num_key_value_heads"]
    layers = [
        (
            linear(hidden + 2 * keys, hidden),
            linear(hidden, hidden),
            DenseMlp(linear(2 * inner, hidden), linear(hidden, inner)),
        )
        for _ in range(_LAYERS)
    ]
    x, batch = bench.random(_TOKENS[-1], hidden), SimpleNamespace(gpu=gpu)
    norm = Norm(x.new_ones(hidden), CONFIG["rms_norm_eps"])

    def forward(tokens: int) -> None:
        stream = Residual(x[:tokens].clone())
        for qkv, output, mlp in layers:
            qkv(Normed(stream, norm), batch)
            output.add_to(stream, x[:tokens], batch)
            mlp(Normed(stream, norm), stream, batch)

    return forward


def _record(forward: Callable[[int], None], tokens: int) -> "torch.cuda.CUDAGraph":
    import torch

    forward(tokens)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        forward(tokens)
    return graph


def _microseconds(graph: "torch.cuda.CUDAGraph") -> float:
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)
