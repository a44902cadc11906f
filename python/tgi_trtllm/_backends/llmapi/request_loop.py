"""Carries requests from the bridge to the `LLM`, and tokens back, on one event loop.

The library wakes the readers of a step together, so their updates leave as one batch.
"""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tgi_trtllm._backends.link import Link
from tgi_trtllm._backends.llmapi.generation import Generator
from tgi_trtllm._backends.llmapi.statistics import Statistics
from tgi_trtllm._contract import Cancel, Request, Sampling, Step, Update

_STATISTICS_SECONDS = 1.0
_PROBES = 3
_SILENCE_SECONDS = 20.0


async def probe(generator: Generator, sampling: Sampling = Sampling()) -> None:  # noqa: B008
    """The least request that reads a prompt and decodes."""
    await generator.generate(Request(0, [0], 2, sampling=sampling), lambda _: None)


async def warm_up(generator: Generator) -> None:
    """The PyTorch sampler compiles its kernels when it first samples, which takes longer than the
    watchdog allows. And the worker imports our logits processor when it first gets one."""
    options = generator.sampler.capabilities.options
    sampling = Sampling(1.0, top_k=2, top_p=0.5) if "sampling" in options else Sampling()
    await probe(generator, replace(sampling, repetition_penalty=1 + ("penalties" in options)))
    if generator.text_prompts:
        await generator.generate(generator.text_prompts.example(), lambda _: None)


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
        self._steps = 0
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
        self._steps += 1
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
        """After a failed step, the library fails its requests and its loop ends, so that later
        ones are never answered. Requests of our own tell that from bad input, which must not
        bring the server down."""
        while True:
            reason = await self._suspicion
            self._suspicion = self._loop.create_future()
            for _ in range(_PROBES):
                if await self._answers(reason):
                    break
            else:
                raise RuntimeError(f"TensorRT-LLM fails every request: {reason}")

    async def _answers(self, reason: str) -> bool:
        """A probe may wait in a long queue, but not while nothing else moves."""
        task = self._loop.create_task(probe(self._generator))
        try:
            while not task.done():
                steps = self._steps
                await asyncio.wait([task], timeout=_SILENCE_SECONDS)
                if not task.done() and steps == self._steps:
                    raise RuntimeError(f"TensorRT-LLM has stopped answering after: {reason}")
            return task.exception() is None
        finally:
            task.cancel()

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
