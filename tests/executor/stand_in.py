"""Servers on the executor backend: the real adapter, linked against the stand-in Executor."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.support.models import copy_tokenizer, model_folder
from tests.trt_engines.folders import write_engine
from tests.trt_engines.machine import gpu_environment

ROOT = Path(__file__).parents[2]
PREFIX = ROOT / "build/trtllm/prefix"


@cache
def adapter():
    for program in ("cmake", "c++", "make"):
        require_program(program)
    command = ["make", "-C", ROOT / "backends/trtllm", "stand-in", f"PYTHON={sys.executable}"]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    return PREFIX / "lib/libtgi_trtllm_adapter.so"


def require_program(name):
    if shutil.which(name) is None:
        pytest.skip(f"needs {name}")


def stand_in_environment():
    """A machine with two GPUs and the adapter, whose MPI stays on loopback."""
    return {
        **gpu_environment(["9.0", "9.0"]),
        "TGI_TRTLLM_ADAPTER": adapter(),
        "OMPI_MCA_btl": "self,vader",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_oob_tcp_if_include": "lo",
    }


def model_engine(folder, ranks=1, checkpoint=None, **build_config):
    """An engine that gives the real tokens of the default model, or of one with its tokenizer."""
    if ranks > 1:
        require_program("mpicxx")
    limits = {"max_batch_size": 16, "max_seq_len": 1024, **build_config}
    engine = write_engine(folder, checkpoint or model_folder(), tp_size=ranks, **limits)
    copy_tokenizer(engine)
    shutil.copyfile(model_folder() / "generation_config.json", engine / "generation_config.json")
    return engine


def echo_engine(folder, step_seconds=0.0, ranks=1, **build_config):
    """An engine that repeats the prompt, as the synthetic backend does, and needs no PyTorch."""
    engine = model_engine(folder, ranks, **{"max_seq_len": 8192, **build_config})
    (engine / "rank0.engine").write_text(f"echo {round(step_seconds * 1e6)}")
    return engine


def set_fault(engine, fault):
    """Every forward pass throws ("fail"), one does ("fail-once"), or it waits ("hang"); or None."""
    path = Path(engine, "fault")
    if fault is None:
        path.unlink(missing_ok=True)
    else:
        path.write_text(fault)
