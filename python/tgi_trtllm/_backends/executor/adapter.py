"""Finds and loads the C++ adapter, and says what to do when that fails."""

import os
import sys
from pathlib import Path
from typing import Any

from tgi_trtllm import _native
from tgi_trtllm._errors import UserError
from tgi_trtllm._trt_engines.release import PINNED_VERSION

VARIABLE = "TGI_TRTLLM_ADAPTER"
_NAME = "libtgi_trtllm_adapter.so"
_HINT = (
    "Use this project's image, which has it. Or build it inside NVIDIA's TensorRT-LLM "
    f"{PINNED_VERSION} image: `cmake -S backends/trtllm -B build/adapter && "
    "cmake --build build/adapter && cmake --install build/adapter`."
)
_ENGINE_HINTS = {
    "deserialize": "Build the engine again on this machine, with `tgi-trtllm build-engine`.",
    "attention window too large": "Lower --max-total-tokens, quantize, or use more GPUs.",
    "out of memory": "Free the GPU, or lower --max-batch-size or --cuda-memory-fraction.",
}


def find_adapter() -> Path:
    if given := os.environ.get(VARIABLE):
        if not Path(given).is_file():
            raise UserError(f"{VARIABLE} is {given}, which is not a file. It must name {_NAME}.")
        return Path(given).absolute()
    folders = dict.fromkeys([Path(sys.prefix, "lib"), Path("/usr/local/lib")])
    for folder in folders:
        if (folder / _NAME).is_file():
            return folder / _NAME
    raise UserError(
        f"The executor backend needs {_NAME}, which is not in {' or '.join(map(str, folders))}, "
        f"and {VARIABLE} is not set. {_HINT}"
    )


def load_executor(config: dict[str, Any], *, leader: bool) -> _native.Executor:
    adapter = find_adapter()
    # TensorRT-LLM starts MPI even for one GPU, and Open MPI would fork a daemon for it.
    os.environ.setdefault("OMPI_MCA_ess_singleton_isolated", "1")
    # NVIDIA's Python package does this on import, against a fault in UCC's allgather.
    os.environ.setdefault("OMPI_MCA_coll_ucc_enable", "0")
    try:
        return _native.Executor(str(adapter), config, leader)
    except OSError as error:
        no_driver = "libcuda.so" in str(error) or "libnvidia-ml.so" in str(error)
        hint = "That is the GPU's driver: start the container with --gpus all."
        raise UserError(
            f"Cannot load the adapter for TensorRT-LLM: {error}. {hint if no_driver else _HINT}"
        ) from None
    except RuntimeError as error:
        reason = str(error).rstrip(".")
        hints = (hint for sign, hint in _ENGINE_HINTS.items() if sign in reason.lower())
        message = f"Cannot run the engine in {config['engine_folder']}: {reason}."
        raise UserError(" ".join([message, *hints])) from None
