"""A model loaded in this process, with the router in front of it."""

import contextlib
import os
import weakref

from tgi_trtllm import _native
from tgi_trtllm._errors import UserError
from tgi_trtllm._offline.tasks import Task
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._options.watchdog import watchdog_seconds
from tgi_trtllm._runtime import Runtime, RuntimePlan, plan

# Callers bound their own work by `capacity`, so the router never has to refuse any.
_ROUTER = {"max_concurrent_requests": 2**32 - 1}
_QUEUE_DEPTH_IN_BATCHES = 4
_SMALLEST_CAPACITY = 256
_CLOSE_SECONDS = 60
_CLOSE_SECONDS_IF_FAILED = 4


class LoadedModel:
    def __init__(self, options: RuntimeOptions) -> None:
        planned = plan(options)
        _require_one_rank(planned)
        seconds = watchdog_seconds(options, planned.backend.devices)
        runtime = Runtime(planned, _ROUTER)
        try:
            self.limits = runtime.start()
            self._router = _native.Offline(runtime.router, seconds)
        except BaseException:
            runtime.close(timeout=0)
            raise
        self.capacity = max(
            _QUEUE_DEPTH_IN_BATCHES * self.limits.max_batch_size, _SMALLEST_CAPACITY
        )
        """So many tasks in flight keep the backend's batch full."""
        self._pid = os.getpid()
        # Also runs at exit, where a backend thread that is still in PyTorch would abort Python.
        self._close = weakref.finalize(self, _close, self._router, runtime, self._pid)

    def submit(self, inbox: _native.Inbox, tasks: list[tuple[int, Task]]) -> None:
        if os.getpid() != self._pid:
            raise UserError("An LLM does not survive a fork. Make it in the process that uses it.")
        self._router.submit(inbox, tasks)

    def close(self) -> None:
        self._close()


def _require_one_rank(planned: RuntimePlan) -> None:
    launcher = planned.backend.ranks
    if launcher and (ranks := launcher.count(planned.model)) > 1:
        raise UserError(
            f"This engine has {ranks} ranks, which cannot run inside one process. Use the server: "
            f"tgi-trtllm serve --model-id {planned.model.id}"
        )


def _close(router: _native.Offline, runtime: Runtime, pid: int) -> None:
    if os.getpid() != pid:
        return
    failed = router.close()
    # The garbage collector may call this on the backend's own thread, which cannot be joined.
    with contextlib.suppress(RuntimeError):
        runtime.close(_CLOSE_SECONDS_IF_FAILED if failed else _CLOSE_SECONDS)
