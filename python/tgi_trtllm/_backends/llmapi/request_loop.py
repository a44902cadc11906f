"""Carries requests from the bridge to the `LLM`, and tokens back, on one event loop.

The library wakes the readers of a step together, so their updates leave as one batch.
"""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from tgi_trtllm._backends.link import Link
from tgi_trtllm._backends.llmapi.generation import Generator
from tgi_trtllm._backends.llmapi.statistics import Statistics
from tgi_trtllm._contract import Cancel, Request, Step, Update

_STATISTICS_SECONDS = 1.0
_PROBES = 3


async def probe(generator: Generator) -> None:
    """The least request that reads a prompt and decodes."""
    await generator.generate(Request(0, prompt=[0], max_new_tokens=2), lambda _: None)


class RequestLoop:
    def __init__(self, link: Link, generator: Generator, statistics: Statistics) -> None:
        self._link = link
        self._generator = generator
        self._statistics = statistics
        self._loop = asyncio.get_running_loop()
        self._over: asyncio.Future[None] = self._loop.create_future()
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._running: set[int] = set()
        self._updates: list[Update] = []
        self._busy = asyncio.Event()
        self._suspicion: asyncio.Future[str] = self._loop.create_future()

    async def serve(self) -> None:
        """Returns when the router shuts the backend down, and raises if the library dies."""
        threading.Thread(target=self._listen, name="llmapi-commands", daemon=True).start()
        watchers = [self._start(self._watch_statistics()), self._start(self._watch_health())]
        try:
            await self._over
        finally:
            for task in (*watchers, *self._requests.values()):
                task.cancel()

    def _listen(self) -> None:
        """Parks on the bridge, which an event loop cannot wait for."""
        with suppress(RuntimeError):  # The loop closes first after a fatal error.
            while (commands := self._link.receive(wait=True)) is not None:
                self._loop.call_soon_threadsafe(self._obey, commands)
            self._loop.call_soon_threadsafe(self._end, None)

    def _obey(self, commands: list[Request | Cancel]) -> None:
        for command in commands:
            if isinstance(command, Request):
                self._requests[command.id] = self._start(self._answer(command))
            elif task := self._forget(command.id):
                task.cancel()
        self._busy.set()
        self._report()

    async def _answer(self, request: Request) -> None:
        try:
            await self._generator.generate(request, self._deliver)
        except Exception as error:
            reason = str(error) or type(error).__name__
            self._deliver(Update(request.id, end="failed", error=reason))
            if not self._suspicion.done():
                self._suspicion.set_result(reason)

    def _deliver(self, update: Update) -> None:
        if not self._updates:
            self._loop.call_soon(self._send)
        self._updates.append(update)
        if update.end:
            self._forget(update.id)
        elif update.prefill:
            self._running.add(update.id)

    def _forget(self, id: int) -> "asyncio.Task[None] | None":
        self._running.discard(id)
        return self._requests.pop(id, None)

    def _send(self) -> None:
        updates, self._updates = self._updates, []
        self._report()
        self._link.send(Step(updates=updates))

    def _report(self) -> None:
        stats = self._statistics.stats
        stats.running = len(self._running)
        stats.waiting = len(self._requests) - stats.running
        if not self._requests:
            stats.kv_tokens_used = 0  # An idle library records no iteration that would say so.
        self._link.report(stats)

    async def _watch_statistics(self) -> None:
        while True:
            await self._busy.wait()
            await asyncio.sleep(_STATISTICS_SECONDS)
            if not self._requests:
                self._busy.clear()
            # The chunks of a long prompt yield no token, and only this shows that it lives.
            if await self._statistics.refresh():
                self._send()

    async def _watch_health(self) -> None:
        """A failing forward pass reaches us as each request's own error, for ever.

        Requests of our own tell that from bad input, which must not bring the server down.
        """
        while True:
            reason = await self._suspicion
            self._suspicion = self._loop.create_future()
            for _ in range(_PROBES):
                with suppress(Exception):
                    await probe(self._generator)
                    break
            else:
                raise RuntimeError(f"TensorRT-LLM fails every request: {reason}")

    def _start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self._loop.create_task(work)
        task.add_done_callback(self._check)
        return task

    def _check(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        if self._over.done():
            return
        if error:
            self._over.set_exception(error)
        else:
            self._over.set_result(None)
