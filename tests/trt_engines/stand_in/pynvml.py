"""Stands in for nvidia-ml-py. STAND_IN_GPUS lists compute capabilities; "denied" has no handle.

"mismatch" is a driver that was upgraded without a reboot.
Each GPU has one MIG instance, in the second of its seven places.
"""

import os
from typing import NamedTuple

NAMES = {
    "7.5": "Tesla T4",
    "8.0": "NVIDIA A100-SXM4-80GB",
    "8.9": "NVIDIA L40S",
    "9.0": "NVIDIA H100 80GB HBM3",
    "10.0": "NVIDIA B200",
}
_sessions = []


class NVMLError(Exception):
    pass


class NVMLError_LibraryNotFound(NVMLError):
    pass


class NVMLError_DriverNotLoaded(NVMLError):
    pass


class _Device(NamedTuple):
    number: int
    architecture: str
    is_mig_instance: bool = False


def _architectures():
    if not _sessions:
        raise NVMLError("Uninitialized")
    return _sessions[-1]


def nvmlInit():
    if not (architectures := os.environ.get("STAND_IN_GPUS", "").split()):
        raise NVMLError_DriverNotLoaded("Driver Not Loaded")
    if architectures == ["mismatch"]:
        raise NVMLError("RM has detected an NVML/RM version mismatch.")
    _sessions.append(architectures)


def nvmlShutdown():
    _sessions.pop()


def nvmlDeviceGetCount():
    return len(_architectures())


def nvmlDeviceGetHandleByIndex(index):
    if _architectures()[index] == "denied":
        raise NVMLError("Insufficient Permissions")
    return _Device(index, _architectures()[index])


def nvmlDeviceGetName(handle):
    return NAMES[handle.architecture]


def nvmlDeviceGetCudaComputeCapability(handle):
    return tuple(map(int, handle.architecture.split(".")))


def nvmlDeviceGetUUID(handle):
    if handle.is_mig_instance:
        return f"MIG-{handle.number}9d4e8a2-51c6"
    return f"GPU-{handle.number}0f5c2e1-7a3b"


def nvmlDeviceGetMaxMigDeviceCount(device):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    if index != 1:
        raise NVMLError("Not Found")
    return device._replace(is_mig_instance=True)
