"""A machine with GPUs, as far as NVML tells."""

import os
from importlib import import_module
from pathlib import Path

STAND_IN = Path(__file__).with_name("stand_in")


def gpu_environment(architectures=("9.0",)):
    """The variables under which `visible_gpus` finds these GPUs in a new process."""
    paths = [str(STAND_IN), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "PYTHONPATH": os.pathsep.join(paths),
        "STAND_IN_GPUS": " ".join(architectures),
        "CUDA_VISIBLE_DEVICES": ",".join(str(index) for index in range(len(architectures))),
    }


def enter_machine(monkeypatch, environment):
    """Gives this process the variables of `environment`, and so its GPUs."""
    for name, value in {**environment, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}.items():
        monkeypatch.setenv(name, value)
    nvml = import_module("tests.trt_engines.stand_in.pynvml")
    monkeypatch.setattr("tgi_trtllm._gpus.pynvml", nvml)
