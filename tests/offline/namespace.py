"""Runs a command where only loopback exists: Ray probes cloud metadata addresses otherwise."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.support.server import environment

ROOT = Path(__file__).parents[2]


@cache
def _confinement():
    """With process ids of its own too, so that nothing outlives the command."""
    ip = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if ip is None or shutil.which("unshare") is None:
        return None
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    loopback = ["sh", "-c", '"$0" link set lo up && "$@"', ip]
    for processes in (["--pid", "--fork", "--kill-child", "--mount-proc"], []):
        prefix = ["unshare", *as_root, "--net", *processes, *loopback]
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


def run_confined(command, folder, env=None, timeout=280):
    """The model must be in the cache already."""
    prefix = _confinement()
    if prefix is None:
        pytest.skip("needs a network namespace (unshare and ip) to keep a program on loopback")
    # Short, because Ray's socket paths have a length limit.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "HF_HUB_CACHE": constants.HF_HUB_CACHE,
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # By default Ray's workers yield to every other test, and starve on a busy machine.
            "RAY_worker_niceness": "0",
        }
        return subprocess.run(
            [*prefix, *map(str, command)],
            cwd=folder,
            env=environment(variables | (env or {})),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
