"""Which adapters a request may name, and when one that was unloaded can be dropped."""

from collections import deque

from tgi_trtllm._contract import Adapter, Request
from tgi_trtllm._embedded.step import StepRunner


class AdapterRegistry:
    """Any thread may call `load` and `unload`. The rest belongs to the engine's."""

    def __init__(self, worker: StepRunner) -> None:
        self._worker = worker
        self._loaded: set[int] = set()
        self._of_request: dict[int, int] = {}
        self._unloading: deque[int] = deque()

    def load(self, adapter: Adapter) -> None:
        self._worker.load_adapter(adapter)
        self._loaded.add(adapter.id)

    def unload(self, id: int) -> None:
        self._loaded.discard(id)
        self._unloading.append(id)

    def hold(self, request: Request) -> bool:
        """False if its adapter is unknown."""
        if request.adapter in self._loaded:
            self._of_request[request.id] = request.adapter
            return True
        return not request.adapter

    def release(self, request_id: int) -> None:
        self._of_request.pop(request_id, None)

    def sweep(self) -> None:
        """Drops those that were unloaded and have no request left."""
        for _ in range(len(self._unloading)):
            if (id := self._unloading.popleft()) in self._of_request.values():
                self._unloading.append(id)
            else:
                self._worker.drop_adapter(id)
