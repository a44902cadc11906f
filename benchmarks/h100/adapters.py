"""What LoRA adapters of rank 16 on every linear layer cost, in process and with the prompts."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import CONFIG
from tgi_trtllm._contract import Adapter, Request
from tgi_trtllm._options import BackendOptions

if TYPE_CHECKING:
    from tgi_trtllm._embedded.engine import Engine

_RANK, _ADAPTERS = 16, 8
_INPUT_TOKENS, _OUTPUT_TOKENS = 128, 256
_LOADS = {"one stream, one adapter": 1, f"64 streams, {_ADAPTERS} adapters": 64}
_ids = count(1)


def measure_adapters(model: Path) -> Iterator[Figure]:
    """The base model's figures are from the same engine, whose batches then take no LoRA kernel."""
    from tgi_trtllm._embedded.engine import Engine
    from tgi_trtllm._embedded.warm_up import warm_up

    folder = _save(model.parent / "adapter")
    # Small caches, so that the engines fit beside each other.
    bf16 = BackendOptions(random_weights=True, enable_lora=True, max_batch_total_tokens=32_768)
    fp8 = replace(bf16, quantize="fp8", kv_cache_dtype="fp8")
    for precision, options in {"bf16": bf16, "FP8": fp8}.items():
        engine = Engine.load(model, options)
        warm_up(engine)
        gc.freeze()
        for id in range(1, _ADAPTERS + 1):
            engine.load_adapter(Adapter(id, str(id), str(folder)))
        for label, streams in _LOADS.items():
            base, adapted = (
                max(_tokens_per_second(engine, adapters) for _ in range(2))
                for adapters in ([0] * streams, [1 + one % _ADAPTERS for one in range(streams)])
            )
            name = f"{precision}, {label}, {_INPUT_TOKENS}/{_OUTPUT_TOKENS}"
            note = f"{adapted / base:.0%} of the base model's {base:,.0f}"
            yield Figure(name, adapted, "tokens/s", note)


def _tokens_per_second(engine: "Engine", adapters: list[int]) -> float:
    started = time.perf_counter()
    for adapter in adapters:
        id = next(_ids)
        engine.add(Request(id, range(id, id + _INPUT_TOKENS), _OUTPUT_TOKENS, adapter=adapter))
    while engine.busy:
        for update in engine.step().updates:
            if update.end == "failed":
                raise RuntimeError(update.error)
    return len(adapters) * _OUTPUT_TOKENS / (time.perf_counter() - started)


def _save(folder: Path) -> Path:
    from tests.embedded.adapters import save_adapter

    hidden, inner = CONFIG["hidden_size"], CONFIG["intermediate_size"]
    keys = hidden * CONFIG["num_key_value_heads"] // CONFIG["num_attention_heads"]
    modules = {f"self_attn.{which}_proj": (hidden, hidden) for which in "qo"}
    modules |= {f"self_attn.{which}_proj": (keys, hidden) for which in "kv"}
    modules |= {f"mlp.{which}_proj": (inner, hidden) for which in ("gate", "up")}
    modules["mlp.down_proj"] = hidden, inner
    shapes = {
        f"model.layers.{layer}.{name}": shape
        for layer in range(CONFIG["num_hidden_layers"])
        for name, shape in modules.items()
    }
    save_adapter(folder, shapes, _RANK, std=0.01)
    return folder
