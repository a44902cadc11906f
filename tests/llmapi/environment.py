"""Installs the stand-in `tensorrt_llm` for one process, as one release or another."""

import json
import os
import tempfile
from pathlib import Path

from tests.trt_engines.machine import gpu_environment
from tgi_trtllm._trt_engines.release import PINNED_VERSION

STAND_IN = Path(__file__).with_name("stand_in")
REPOSITORY = Path(__file__).parents[2]
RELEASES = (PINNED_VERSION, "1.3.0rc3", "1.3.0")
"""The older spellings, the source that was read, and what came after engines."""


def stand_in_environment(parent, release=PINNED_VERSION, gpus=("9.0",)):
    Path(parent).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="trtllm-", dir=parent))
    declare_package(folder, "tensorrt_llm", release)
    machine = gpu_environment(gpus)
    paths = [folder, STAND_IN, REPOSITORY, machine["PYTHONPATH"]]
    return {
        **machine,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "STAND_IN_FOLDER": str(folder),
        "TGI_TRTLLM_CACHE": str(Path(parent, "cache")),
    }


def declare_package(folder, name, version):
    """Enough for `importlib.metadata`, in a folder on the path."""
    information = Path(folder, f"{name}-{version}.dist-info")
    information.mkdir()
    (information / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def set_fault(environment, fault):
    """For a build: wait, memory, killed. For `LLM`: import, load, hash, fail, crash, hang."""
    staged = Path(environment["STAND_IN_FOLDER"], "next-fault")
    staged.write_text(fault or "")
    staged.replace(staged.with_name("fault"))


def calls(environment, name):
    """What the stand-in has recorded of the calls of one kind."""
    path = Path(environment["STAND_IN_FOLDER"], "calls.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [call for call in map(json.loads, lines) if call["call"] == name]
