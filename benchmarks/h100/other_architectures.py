"""A dense and an expert shape, each natively and then through transformers."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import CONFIG, save_model
from benchmarks.h100.served import run, serve, throughput
from benchmarks.h100.shapes import config_of

MODELS = {
    "llama-8b": (CONFIG, "LlamaForCausalLM"),
    "qwen3-30b-a3b": (config_of("qwen3-30b-a3b"), "Qwen3MoeForCausalLM"),
}


def save_with_own_code(folder: Path, config: dict[str, Any], architecture: str) -> Path:
    """With --trust-remote-code it is not native, though its code is only transformers' class."""
    save_model(folder, config | {"auto_map": {"AutoModelForCausalLM": f"own.{architecture}"}})
    (folder / "own.py").write_text(f"from transformers import {architecture}\n")
    return folder


def measure_other_architectures(llama: Path) -> Iterator[Figure]:
    os.environ["HF_MODULES_CACHE"] = str(llama.parent / "modules")
    for name, (config, architecture) in MODELS.items():
        model = save_with_own_code(llama.parent / f"own-{name}", config, architecture)
        native = _one_stream(name, model, "native")
        yield native
        other = _one_stream(name, model, "transformers", "--trust-remote-code")
        yield other
        yield Figure(f"{name}, share of the native speed", 100 * other.value / native.value, "%")


def _one_stream(name: str, model: Path, implementation: str, *flags: str) -> Figure:
    with serve(model, *flags) as (server, _):
        if server.http.get("/info").json()["model_implementation"] != implementation:
            raise RuntimeError(f"{name} did not run as {implementation}:\n{server.log}")
        return throughput(
            f"{name}, {implementation}", run(server.url, (128, 128), 4, concurrency=1)
        )
