"""`--watchdog-timeout` and its default, for a server and for a job."""

import os
from collections.abc import Collection
from pathlib import Path

from tgi_trtllm import _native
from tgi_trtllm._options.runtime import RuntimeOptions

CPU_WATCHDOG_SECONDS = 600


def watchdog_seconds(asked: RuntimeOptions, backend_devices: Collection[str]) -> float:
    """`backend_devices` are those on which any backend that may be chosen can run."""
    if asked.watchdog_timeout is not None:
        return asked.watchdog_timeout
    if _may_run_on_cpu(backend_devices, asked.backend_options.device):
        return CPU_WATCHDOG_SECONDS
    flags = {flag["name"]: flag for flag in _native.flags()["ServerConfig"]}
    return float(flags["watchdog_timeout"]["default"])


def _may_run_on_cpu(backend_devices: Collection[str], device: str | None) -> bool:
    """Asks neither PyTorch nor the driver, which take seconds."""
    if device is not None or "cpu" not in backend_devices:
        return device == "cpu"
    return (
        os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not Path("/dev/nvidiactl").exists()
    )
