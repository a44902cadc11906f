"""Joins the ranks in a group of `torch.distributed`: NCCL's between GPUs, and otherwise gloo's.

It is not the default group, which a program that uses `LLM` may need for itself.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.parallel import Parallel

_MEETING = timedelta(minutes=2)
_COLLECTIVE = timedelta(days=1)
"""A rank may wait long for another's weights. Later, --watchdog-timeout decides."""
_NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    # Otherwise PyTorch would end the process when a rank fails, and keep reading the store.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


def join(rank: int, config: EngineConfig, meeting_place: Path) -> Parallel:
    """Returns once all ranks have joined. The folder is not needed after that."""
    devices = config.device, *config.follower_devices
    size, device = len(devices), devices[rank]
    store = distributed.FileStore(str(meeting_place / "store"), size)  # type: ignore[attr-defined]
    store.set_timeout(_MEETING)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # NCCL refuses ranks that share a GPU. Those can have no CUDA graphs, as gloo waits on the host.
    make = _nccl if device.type == "cuda" and len(set(devices)) == size else _gloo
    parallel = Parallel(rank, size, make(store, rank, size), device)
    parallel.least(0)  # NCCL connects in its first collective.
    return parallel


def abort(parallel: Parallel) -> None:
    """Ends NCCL's kernels, which would wait for a dead rank for ever. It returns only once the
    CUDA graphs that have them are gone. gloo notices a dead rank by itself."""
    # A collective that began now would wait for the abort, and so keep the graphs alive.
    parallel.is_aborted = True
    if not isinstance(parallel.group, distributed.ProcessGroupGloo):
        parallel.group.abort()


def _nccl(store: Any, rank: int, size: int) -> Any:
    os.environ.update(_NCCL_SETTINGS)
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _COLLECTIVE
    return nccl(store, rank, size, options)


def _gloo(store: Any, rank: int, size: int) -> Any:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._threads = _COLLECTIVE, 1
    with ThreadPoolExecutor(1, initializer=_never_preempt) as thread:
        options._devices = [thread.submit(gloo.create_device, hostname="127.0.0.1").result()]
    return gloo(store, rank, size, options)


def _never_preempt() -> None:
    """gloo's thread for sockets inherits this. It spins on a lock if it preempts the holder, which
    on busy cores makes a collective ten times slower."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
