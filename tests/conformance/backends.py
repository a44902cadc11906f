"""A server on each backend, with a model's real tokens and no GPU."""

from tests.executor import stand_in
from tests.llmapi import environment as llmapi
from tests.support.server import Server

_RELEASES = dict(zip(("llmapi", "llmapi-candidate", "llmapi-late"), llmapi.RELEASES, strict=True))


def backend_server(name, scratch, setup):
    """`executor` and `llmapi` run on stand-ins for NVIDIA's library."""
    kind, ranks = name.partition("-")[0], 2 if name.endswith("-2-ranks") else 1
    if kind == "executor":
        engine = stand_in.model_engine(scratch / "engine", ranks, setup.folder, **setup.engine)
        return Server("--model-id", engine, *setup.flags, env=stand_in.stand_in_environment())
    flags = ["--model-id", setup.folder, "--backend", kind]
    if kind == "embedded":
        return Server(*flags, "--device", "cpu", "--num-shard", ranks, *setup.flags)
    flags += ["--max-batch-size", 16, "--max-total-tokens", 1024]
    return Server(*flags, *setup.flags, env=llmapi.stand_in_environment(scratch, _RELEASES[name]))
