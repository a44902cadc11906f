"""The LoRA adapters that the library may be given, and whose turn it is on the GPU."""

import asyncio
import bisect
import shutil
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tgi_trtllm._backends.llmapi.library import Library
from tgi_trtllm._contract import Adapter, Request
from tgi_trtllm._trt_engines.lora import LoraShapes


class _Waiter(NamedTuple):
    priority: int
    request: int
    adapter: int
    turn: asyncio.Event


class Adapters:
    """Any thread may load and unload. The rest belongs to the event loop."""

    def __init__(
        self, library: Library, shapes: LoraShapes, max_loras: int, max_rank: int, scratch: Path
    ) -> None:
        self._library, self._shapes, self._scratch = library, shapes, scratch
        self._max_loras, self._max_rank = max_loras, max_rank
        self._loaded: dict[int, Any] = {}
        self._running = Counter[int]()
        self._waiting: list[_Waiter] = []

    def load(self, adapter: Adapter) -> None:
        from tgi_trtllm._backends.trt_adapters import UniformAdapter

        uniform = UniformAdapter.read(adapter, self._shapes, self._max_rank)
        folder = self._scratch / str(adapter.id)
        folder.mkdir()
        uniform.save(folder)
        self._loaded[adapter.id] = self._library.api.LoRARequest(
            adapter.name, adapter.id, str(folder)
        )

    def unload(self, id: int) -> None:
        """The library has no call for it, and keeps what it has read."""
        del self._loaded[id]
        shutil.rmtree(self._scratch / str(id))

    @asynccontextmanager
    async def turn(self, request: Request) -> AsyncIterator[Any]:
        """Gives the request's `LoRARequest`, once the library has room for one more adapter. Past
        `max_loras` its cache may be full, and that would fail a whole step."""
        waiter = _Waiter(request.priority, request.id, request.adapter, asyncio.Event())
        bisect.insort(self._waiting, waiter)
        try:
            self._admit()
            await waiter.turn.wait()
            if (lora := self._loaded.get(request.adapter)) is None:
                raise LookupError("the request's adapter is not loaded")
            yield lora
        finally:
            if waiter.turn.is_set():
                self._running -= Counter([request.adapter])
            else:
                self._waiting.remove(waiter)
            self._admit()

    def _admit(self) -> None:
        """Nothing passes a first request that must wait, or that one could wait for ever."""
        while self._waiting:
            first = self._waiting[0]
            if first.adapter not in self._running and len(self._running) >= self._max_loras:
                return
            self._running[first.adapter] += 1
            self._waiting.pop(0).turn.set()
