"""Builds one engine: `python -m tgi_trtllm._trt_engines.build_worker <folder>`.

It reads `arguments.json` there, and leaves `saved/` or `error.txt`. It has a process of its own
because importing TensorRT-LLM starts MPI, and a failed build can abort.
"""

import ctypes
import json
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

ARGUMENTS, SAVED, ERROR = "arguments.json", "saved", "error.txt"
_PR_SET_PDEATHSIG = 1


def build(arguments: dict[str, Any], folder: Path) -> None:
    api = import_module("tensorrt_llm.llmapi")
    # `tensorrt_llm.LLM` is the PyTorch runtime, and builds nothing.
    builder = import_module("tensorrt_llm._tensorrt_engine").LLM

    plugins = arguments["build_config"].pop("plugin_config")
    if lora := arguments["build_config"].get("lora_config"):
        lora_config = import_module("tensorrt_llm.lora_helper").LoraConfig(**lora)
        arguments["build_config"]["lora_config"] = lora_config
    arguments["build_config"] = api.BuildConfig(**arguments["build_config"])
    for name, value in plugins.items():
        setattr(arguments["build_config"].plugin_config, name, value)
    algorithms = arguments["quant_config"].items()
    arguments["quant_config"] = api.QuantConfig(
        **{key: api.QuantAlgo[name] for key, name in algorithms if name}
    )
    if "calib_config" in arguments:
        arguments["calib_config"] = api.CalibConfig(**arguments["calib_config"])

    # The workspace holds a whole engine, which a container's /tmp may have no room for.
    llm = builder(**arguments, workspace=str(folder))
    try:
        llm.save(str(folder / SAVED))
    finally:
        llm.shutdown()


def main(folder: Path) -> None:
    # Without this, a build would hold the GPU for minutes after its command was killed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        build(json.loads((folder / ARGUMENTS).read_text()), folder)
    except Exception as error:
        (folder / ERROR).write_text(f"{type(error).__name__}: {error}")
        raise


# The library's MPI workers import the main module again.
if __name__ == "__main__":
    main(Path(sys.argv[1]))
