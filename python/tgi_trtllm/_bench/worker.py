"""One process of the load generator. It talks to its parent in pickles, over its standard streams.

The parent sends a `WorkerLoad`; the worker connects and sends `Connected`; the parent sends a
newline to start the clock; the worker sends counts of finished requests, then `Timings` or
`RequestFailed`.
"""

import asyncio
import os
import pickle
import resource
import ssl
import sys
import time
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from tgi_trtllm._bench.answer import RequestFailed, TimedAnswer

# Few enough for any server's backlog: a dropped SYN costs a second.
_CONNECTS_AT_ONCE = 16
_PROGRESS_SECONDS = 0.5
# A server may close an idle connection just as a request leaves, so none waits for longer.
_IDLE_SECONDS = 1.0
_BUFFER = memoryview(bytearray(1 << 16))


@dataclass(frozen=True)
class Turn:
    pause: float
    """Seconds after the answer before it."""
    request: list[bytes]
    input_tokens: int
    """The server must read at least these."""


@dataclass(frozen=True)
class Conversation:
    start: float | None
    """Seconds into the run, or None for as soon as a stream is free."""
    turns: list[Turn]


@dataclass(frozen=True)
class WorkerLoad:
    host: str
    port: int
    tls: bool
    conversations: list[Conversation]
    streams: int
    output_tokens: int
    timeout: float


class Connected:
    pass


@dataclass
class Timings:
    """Times are seconds on the monotonic clock, which all processes share."""

    start: float
    end: float = 0.0
    cpu_seconds: float = 0.0
    input_tokens: int = 0
    cached_tokens: int = 0
    events: int = 0
    reads: int = 0
    first_token: list[float] = field(default_factory=list)
    per_token: list[float] = field(default_factory=list)
    """Like `first_token`, one for each request; but none if answers have one token."""
    latency: list[float] = field(default_factory=list)
    gaps: "array[float]" = field(default_factory=lambda: array("f"))

    def add(self, answer: TimedAnswer, turn: Turn) -> None:
        arrivals, usage = answer.arrivals, answer.usage
        self.end = max(self.end, answer.received)
        self.input_tokens += usage.get("prompt_tokens", turn.input_tokens)
        self.cached_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        self.events += len(arrivals)
        self.reads += len(set(arrivals))
        self.first_token.append(arrivals[0] - answer.sent)
        self.latency.append(answer.received - answer.sent)
        if answer.output_tokens > 1:
            self.per_token.append((answer.received - arrivals[0]) / (answer.output_tokens - 1))
        self.gaps.extend([after - before for before, after in pairwise(arrivals)])


class _Connection(asyncio.BufferedProtocol):
    """Reads in callbacks, so that an event wakes no coroutine."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.answer: TimedAnswer | None = None
        self._done: asyncio.Future[None] = asyncio.Future()

    async def ask(self, request: bytes, late_since: float | None) -> TimedAnswer:
        answer = self.answer = TimedAnswer(time.monotonic())
        answer.sent = late_since or answer.sent
        self._done = asyncio.Future()
        self.transport.write(request)
        await self._done
        if not answer.response.keep_alive:
            self.transport.close()
        return answer

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        if answer := self.answer:
            try:
                answer.feed(_BUFFER[:nbytes].tobytes(), time.monotonic())
            except RequestFailed as error:
                self.finish(error)
            else:
                if answer.response.complete:
                    self.finish(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if answer := self.answer:
            answer.response.feed_eof()
            cut = RequestFailed("the server closed the connection before the answer's end")
            self.finish(None if answer.response.complete else cut)

    def finish(self, error: RequestFailed | None) -> None:
        self.answer = None
        if self._done.done():
            return
        if error:
            self._done.set_exception(error)
        else:
            self._done.set_result(None)


class _Worker:
    def __init__(self, load: WorkerLoad) -> None:
        self._load = load
        self._tls = ssl.create_default_context() if load.tls else None
        self._connects = asyncio.Semaphore(_CONNECTS_AT_ONCE)
        self._connections: dict[int, _Connection] = {}

    async def run(self) -> Timings:
        first = self._load.conversations[: self._load.streams]
        soon = sum((conversation.start or 0) <= _IDLE_SECONDS for conversation in first)
        await asyncio.gather(*map(self._connect, range(soon)))
        _send(Connected())
        if not sys.stdin.buffer.readline():
            raise SystemExit
        cpu_before = time.process_time()
        timings = Timings(start=time.monotonic())
        waiting = iter(self._load.conversations)
        streams = range(self._load.streams)
        work = asyncio.gather(*(self._run_stream(stream, waiting, timings) for stream in streams))
        while not work.done():
            await asyncio.wait([work], timeout=_PROGRESS_SECONDS)
            self._end_silent_requests()
            _send(len(timings.latency))
        await work
        timings.cpu_seconds = time.process_time() - cpu_before
        return timings

    async def _run_stream(
        self, stream: int, waiting: Iterator[Conversation], timings: Timings
    ) -> None:
        for conversation in waiting:
            late_since = None
            if conversation.start is not None:
                due = timings.start + conversation.start
                # The wait for a free stream counts: a slow server must not lighten its own load.
                late_since = due if due < time.monotonic() else None
                await self._idle_until(stream, due)
            for turn in conversation.turns:
                if turn.pause:
                    await self._idle_until(stream, time.monotonic() + turn.pause)
                connection = await self._connect(stream)
                answer = await connection.ask(b"".join(turn.request), late_since)
                answer.check(turn.input_tokens, self._load.output_tokens)
                timings.add(answer, turn)
                late_since = None

    async def _idle_until(self, stream: int, due: float) -> None:
        if (spare := due - time.monotonic() - _IDLE_SECONDS) > 0:
            if connection := self._connections.pop(stream, None):
                connection.transport.close()
            await asyncio.sleep(spare)
        await self._connect(stream)
        await asyncio.sleep(due - time.monotonic())

    async def _connect(self, stream: int) -> _Connection:
        """The stream's connection, which is opened if it has none."""
        if (kept := self._connections.get(stream)) and not kept.transport.is_closing():
            return kept
        load, loop = self._load, asyncio.get_running_loop()
        async with self._connects:
            try:
                opening = loop.create_connection(_Connection, load.host, load.port, ssl=self._tls)
                transport, connection = await asyncio.wait_for(opening, load.timeout)
            except (OSError, asyncio.TimeoutError) as error:
                raise RequestFailed(f"no connection: {str(error) or 'timed out'}") from error
        connection.transport = transport
        self._connections[stream] = connection
        return connection

    def _end_silent_requests(self) -> None:
        oldest = time.monotonic() - self._load.timeout
        for connection in self._connections.values():
            if connection.answer and connection.answer.received < oldest:
                connection.finish(RequestFailed(f"nothing came for {self._load.timeout:g} s"))


def _send(message: object) -> None:
    try:
        pickle.dump(message, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    except BrokenPipeError:  # The parent is gone.
        os._exit(1)


def main() -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    load = pickle.load(sys.stdin.buffer)
    try:
        _send(asyncio.run(_Worker(load).run()))
    except RequestFailed as error:
        _send(error)
