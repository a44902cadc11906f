"""The GPUs that CUDA will see, found without loading CUDA into this process."""

import os
import re
import subprocess
from dataclasses import dataclass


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
    table = _nvidia_smi("--query-gpu=uuid,compute_cap,name", "--format=csv,noheader")
    rows = re.findall(r"^(GPU-\S+), (\d+\.\d+), (.+)$", table, re.MULTILINE)
    by_uuid = {uuid: GpuInfo(name.strip(), architecture) for uuid, architecture, name in rows}
    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None:
        return list(by_uuid.values())
    gpus = []
    for entry in selection.split(","):
        uuid = _uuid_of(entry.strip(), list(by_uuid))
        if uuid not in by_uuid:
            break  # CUDA ignores everything from the first entry that names no GPU.
        gpus.append(by_uuid[uuid])
    return gpus


def number_gpus_by_bus() -> None:
    """Makes CUDA count GPUs as `visible_gpus` does. By default it puts the fastest first."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")


def shortage(needed: int, gpus: list[GpuInfo]) -> str | None:
    """Says so if there are too few GPUs."""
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


def _uuid_of(entry: str, uuids: list[str]) -> str:
    if entry.isdecimal():
        return uuids[int(entry)] if int(entry) < len(uuids) else ""
    if entry.startswith("MIG-"):
        # The listing gives each GPU a line, followed by its MIG instances.
        before, found, _ = _nvidia_smi("-L").partition(entry)
        parents: list[str] = re.findall(r"UUID: (GPU-[^)]+)", before)
        return parents[-1] if found and parents else ""
    return next((uuid for uuid in uuids if entry and uuid.startswith(entry)), "")


def _nvidia_smi(*arguments: str) -> str:
    try:
        command = ["nvidia-smi", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
