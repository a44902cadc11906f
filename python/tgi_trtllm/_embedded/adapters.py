"""Which adapters a request may name, and when one that was unloaded can be dropped."""

from threading import Lock

from tgi_trtllm._contract import Adapter, Request
from tgi_trtllm._embedded.step import StepRunner


class AdapterRegistry:
    """Any thread may call `load` and `unload`. The rest belongs to the engine's."""

    def __init__(self, worker: StepRunner) -> None:
        self._worker = worker
        self._loaded: set[int] = set()
        self._of_request: dict[int, int] = {}
        self._lock = Lock()

    def load(self, adapter: Adapter) -> None:
        self._worker.load_adapter(adapter)
        self._loaded.add(adapter.id)

    def unload(self, id: int) -> None:
        with self._lock:
            self._loaded.discard(id)
            self._drop_if_unused(id)

    def hold(self, request: Request) -> bool:
        """False if its adapter is unknown."""
        with self._lock:
            if request.adapter in self._loaded:
                self._of_request[request.id] = request.adapter
                return True
        return not request.adapter

    def release(self, request_id: int) -> None:
        with self._lock:
            if id := self._of_request.pop(request_id, 0):
                self._drop_if_unused(id)

    def _drop_if_unused(self, id: int) -> None:
        if id not in self._loaded and id not in self._of_request.values():
            self._worker.drop_adapter(id)
