"""A machine with GPUs, as far as `nvidia-smi` tells."""

import os
import tempfile
from pathlib import Path

NAMES = {
    "7.5": "Tesla T4",
    "8.0": "NVIDIA A100-SXM4-80GB",
    "8.9": "NVIDIA L40S",
    "9.0": "NVIDIA H100 80GB HBM3",
    "10.0": "NVIDIA B200",
}


def gpu_environment(parent, architectures=("9.0",)):
    """The variables under which `visible_gpus` finds these GPUs. Each has one MIG instance."""
    table = listing = ""
    for index, architecture in enumerate(architectures):
        name, uuid = NAMES[architecture], f"GPU-{index}0f5c2e1-7a3b"
        table += f"{uuid}, {architecture}, {name}\n"
        listing += f"GPU {index}: {name} (UUID: {uuid})\n"
        listing += f"  MIG 1g.10gb     Device  0: (UUID: MIG-{index}9d4e8a2-51c6)\n"
    Path(parent).mkdir(parents=True, exist_ok=True)
    program = Path(tempfile.mkdtemp(prefix="gpus-", dir=parent), "nvidia-smi")
    program.write_text(
        f"""#!/bin/sh
case "$*" in
  "--query-gpu=uuid,compute_cap,name --format=csv,noheader") printf '{table}' ;;
  -L) printf '{listing}' ;;
  *) exit 2 ;;
esac
"""
    )
    program.chmod(0o755)
    return {
        "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": ",".join(str(index) for index in range(len(architectures))),
    }
