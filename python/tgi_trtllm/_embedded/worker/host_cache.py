"""Host memory for the prefix cache, and the copies to and from it, beside the model's stream."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.staging import stage
from tgi_trtllm._embedded.kernels.staging.reference import Pieces
from tgi_trtllm._embedded.step import Capacity, HostCopy, HostKind, Transfer
from tgi_trtllm._embedded.worker.state import DeviceState
from tgi_trtllm._embedded.worker.transfer import upload

STAGING_BYTES = 2**26
"""On the device, unless one entry is larger."""
_SLAB_BYTES = 2**30
_PINNING_THREADS = 8
_CLOSING_SECONDS = 3


_pinned: dict[int, Tensor] = {}
"""By address. Memory must not be freed while CUDA has it registered."""


def _slab(device: torch.device, shape: tuple[int, int]) -> Tensor:
    """PyTorch's own pinned memory is rounded up to a power of two, and cleared by one thread in
    small pages. NumPy asks for huge ones."""
    slab = torch.from_numpy(memory := np.empty(shape, np.uint8))
    if device.type == "cuda":
        memory.fill(0)
        with torch.cuda.device(device):
            status = torch.cuda.cudart().cudaHostRegister(slab.data_ptr(), memory.nbytes, 0)
        torch.cuda.check_error(status)
        _pinned[slab.data_ptr()] = slab
    return slab


class _HostPool:
    def __init__(self, pools: Sequence[Tensor], entries: int) -> None:
        self.pieces = Pieces(pools)
        size, device = self.pieces.entry_bytes, pools[0].device
        self._per_slab = each = max(_SLAB_BYTES // size, 1)
        shapes = [(min(each, entries - first), size) for first in range(0, entries, each)]
        with ThreadPoolExecutor(_PINNING_THREADS) as threads:
            self._slabs = list(threads.map(partial(_slab, device), shapes))

    def unpin(self) -> None:
        for slab in self._slabs:
            if _pinned.pop(slab.data_ptr(), None) is not None:
                torch.cuda.cudart().cudaHostUnregister(slab.data_ptr())

    def runs(self, entries: Sequence[int]) -> Iterator[Tensor]:
        """The memory of these, with neighbours joined."""
        first = 0
        for end, entry in enumerate(entries, start=1):
            slab, last = divmod(entry, self._per_slab)
            if end == len(entries) or entries[end] != entry + 1 or last + 1 == self._per_slab:
                yield self._slabs[slab][last + 1 - (end - first) : last + 1]
                first = end


class HostCache:
    def __init__(self, state: DeviceState, capacity: Capacity) -> None:
        self._gpu, self._device = state.gpu, state.device
        pages = _HostPool([state.cache.pool], capacity.host_pages)
        self._pools: dict[HostKind, _HostPool] = {"page": pages}
        if recurrent := state.recurrent:
            states = [one.flatten(2) for one in (recurrent.states, recurrent.rings)]
            self._pools["state"] = _HostPool(states, capacity.host_states)
        size = max(STAGING_BYTES, *(pool.pieces.entry_bytes for pool in self._pools.values()))
        self._staging = torch.empty(size, dtype=torch.uint8, device=self._device)
        # With a priority, its short kernels do not queue behind the model's.
        self._stream = torch.cuda.Stream(self._device, priority=-1) if self._gpu else None
        self._unfinished: deque[tuple[int, torch.cuda.Event]] = deque()
        self._started = 0
        if self._stream:
            # If the engine goes, its memory must not be reused while a copy still runs.
            for pool in self._pools.values():
                for tensor in (self._staging, *pool.pieces.pieces):
                    tensor.record_stream(self._stream)
            # This compiles the kernels. Entry 0 of the device is scratch.
            copies = [HostCopy(kind, out, 0, 0) for kind in self._pools for out in (True, False)]
            self.start(Transfer(0, copies, 0))
            self._stream.synchronize()

    def start(self, transfer: Transfer) -> None:
        """After all that the model's stream has queued so far."""
        self._started = transfer.number
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for (kind, out), copies in groupby(transfer.copies, key=attrgetter("kind", "to_host")):
                self._copy(self._pools[kind], list(copies), to_host=out)
        if self._stream:
            self._unfinished.append((transfer.number, self._stream.record_event()))

    def hold_model_for(self, number: int) -> None:
        """Has the model's stream wait for those transfers up to this one that have started."""
        if events := [event for its_number, event in self._unfinished if its_number <= number]:
            torch.cuda.current_stream().wait_event(events[-1])

    def finished(self) -> int:
        while self._unfinished and self._unfinished[0][1].query():
            self._unfinished.popleft()
        return self._unfinished[0][0] - 1 if self._unfinished else self._started

    def close(self) -> None:
        """If a step is stuck, as on a dead rank, the memory stays pinned until the process ends."""
        if not self._stream:
            return
        deadline = time.monotonic() + _CLOSING_SECONDS
        while not (self._stream.query() and torch.cuda.default_stream(self._device).query()):
            if time.monotonic() > deadline:
                return
            time.sleep(0.005)
        for pool in self._pools.values():
            pool.unpin()

    def _copy(self, pool: _HostPool, copies: list[HostCopy], *, to_host: bool) -> None:
        # The sort is stable, so of two stores to one place the later still wins.
        copies.sort(key=lambda copy: copy.on_host)
        on_device = upload([copy.on_device for copy in copies], self._device)
        size = pool.pieces.entry_bytes
        each = len(self._staging) // size
        for first in range(0, len(copies), each):
            entries = on_device[first : first + each]
            rows = self._staging[: len(entries) * size].view(-1, size)
            if to_host:
                stage(self._gpu, pool.pieces, entries, rows, gather=True)
            runs = list(pool.runs([copy.on_host for copy in copies[first : first + each]]))
            for host, staged in zip(runs, rows.split(list(map(len, runs))), strict=True):
                target, source = (host, staged) if to_host else (staged, host)
                target.copy_(source, non_blocking=True)
            if not to_host:
                stage(self._gpu, pool.pieces, entries, rows, gather=False)
