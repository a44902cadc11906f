"""The GPUs that CUDA will see, found through NVML without loading CUDA into this process."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import pynvml


@dataclass(frozen=True)
class GpuInfo:
    name: str
    architecture: str
    """The compute capability, such as "9.0"."""

    @property
    def capability(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.architecture.split("."))

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.architecture})"


def visible_gpus() -> list[GpuInfo]:
    """In the order of `CUDA_VISIBLE_DEVICES`; empty when there is no driver."""
    try:
        pynvml.nvmlInit()
        try:
            return [_describe(device) for device in _selected(_devices())]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []


def driver_fault() -> str | None:
    """Why an installed driver does not work. None if it does, or if there is none."""
    try:
        pynvml.nvmlInit()
        pynvml.nvmlShutdown()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return None
    except pynvml.NVMLError as error:
        return f"NVIDIA's driver does not work ({error})"
    return None


def number_gpus_by_bus() -> None:
    """Makes CUDA count GPUs as `visible_gpus` does. By default it puts the fastest first."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def shortage(needed: int, gpus: list[GpuInfo]) -> str | None:
    """The error message if there are too few GPUs, else None."""
    if not gpus and (fault := driver_fault()):
        return f"{fault}. Check `nvidia-smi`. After an upgrade of the driver, reboot."
    if not gpus:
        return (
            "No GPU is visible. Start the container with `--gpus all`, and check `nvidia-smi` "
            "and CUDA_VISIBLE_DEVICES."
        )
    if len(gpus) < needed:
        return (
            f"{needed} GPUs are needed, and only {len(gpus)} can be seen. Check the container's "
            "`--gpus` and CUDA_VISIBLE_DEVICES."
        )
    return None


def _describe(device: Any) -> GpuInfo:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(device)
    return GpuInfo(pynvml.nvmlDeviceGetName(device), f"{major}.{minor}")


def _devices() -> list[Any]:
    devices = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # The count includes GPUs that are lost, or that a cgroup keeps from this process.
        with suppress(pynvml.NVMLError):
            devices.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return devices


def _selected(devices: list[Any]) -> list[Any]:
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None:
        return devices
    named = (_named(entry.strip(), devices) for entry in selection.split(","))
    # CUDA ignores everything from the first entry that names no GPU.
    return list(takewhile(lambda device: device is not None, named))


def _named(entry: str, devices: list[Any]) -> Any:
    """The GPU with this index or start of a UUID, or the one that holds this MIG instance."""
    if entry.isdecimal():
        return devices[int(entry)] if int(entry) < len(devices) else None
    found = (d for d in devices if entry and any(uuid.startswith(entry) for uuid in _uuids(d)))
    return next(found, None)


def _uuids(device: Any) -> Iterator[str]:
    """A GPU's own, then those of its MIG instances."""
    yield pynvml.nvmlDeviceGetUUID(device)
    with suppress(pynvml.NVMLError):  # The GPU may not support MIG.
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device)):
            with suppress(pynvml.NVMLError):  # No instance has this index.
                instance = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(device, index)
                yield pynvml.nvmlDeviceGetUUID(instance)
