"""A server on each backend, with the default model's real tokens and no GPU."""

import pytest

from tests.executor import stand_in
from tests.llmapi import environment as llmapi
from tests.support.server import Server

BACKENDS = (
    "embedded",
    pytest.param("embedded-2-ranks", marks=pytest.mark.slow),
    "executor",
    "executor-2-ranks",
    "llmapi",
)


def backend_server(name, scratch, *flags):
    """`executor` and `llmapi` run on stand-ins for NVIDIA's library."""
    if name == "embedded":
        return Server("--backend", "embedded", "--device", "cpu", *flags)
    if name == "embedded-2-ranks":
        return backend_server("embedded", scratch, "--num-shard", 2, *flags)
    if name == "llmapi":
        limits = ["--max-batch-size", 16, "--max-total-tokens", 1024]
        return Server(
            "--backend", "llmapi", *limits, *flags, env=llmapi.stand_in_environment(scratch)
        )
    ranks = {"executor": 1, "executor-2-ranks": 2}[name]
    engine = stand_in.model_engine(scratch / "engine", ranks)
    return Server("--model-id", engine, *flags, env=stand_in.stand_in_environment())
