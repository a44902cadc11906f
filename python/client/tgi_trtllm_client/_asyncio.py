"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from functools import wraps
from itertools import count
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, overload

import httpx
from typing_extensions import Self, Unpack

from ._base import NO_LIMITS, BaseClient
from ._calls import Call, Calls, ChatOptions, Messages, chat_call
from ._wire import Events, error_of, read_answer, retry_delay, transport_errors
from .errors import ConnectionFailedError, IncompleteGenerationError
from .types import ChatComplete, ChatCompletionChunk

P = ParamSpec("P")
T = TypeVar("T")


def _whole(
    build: Callable[Concatenate[Any, P], Call[T]],
) -> "Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]]":
    @wraps(build)
    async def method(client: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await client._answer(build(client, *args, **kwargs))

    return method


def _streamed(
    build: Callable[Concatenate[Any, P], Call[T]],
) -> "Callable[Concatenate[AsyncClient, P], AsyncGenerator[T, None]]":
    @wraps(build)
    def method(
        client: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncGenerator[T, None]:
        return client._events(build(client, *args, **kwargs))

    return method


class AsyncClient(BaseClient):
    """Talks to one server. Cancelling a task cancels its request."""

    generate = _whole(Calls.generate)
    generate_stream = _streamed(Calls.generate_stream)
    tokenize = _whole(Calls.tokenize)
    info = _whole(Calls.info)

    @overload
    async def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> ChatComplete: ...

    @overload
    async def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[ChatCompletionChunk, None]: ...

    async def chat(
        self, messages: Messages, *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> ChatComplete | AsyncGenerator[ChatCompletionChunk, None]:
        """Answers a conversation. Closing a stream cancels the request."""
        if stream:
            return self._events(chat_call(ChatCompletionChunk, messages, stream, options))
        return await self._answer(chat_call(ChatComplete, messages, stream, options))

    async def aclose(self) -> None:
        if pool := self._pools.pop(asyncio.get_running_loop(), None):
            await pool.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _prepare(self) -> None:
        self._pools: dict[asyncio.AbstractEventLoop, httpx.AsyncClient] = {}

    def _pool(self) -> httpx.AsyncClient:
        """Connections belong to an event loop, and one client may see many `asyncio.run`s."""
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            for other in list(self._pools):
                if other.is_closed():
                    self._pools.pop(other, None)
            self._pools[loop] = httpx.AsyncClient(limits=NO_LIMITS, follow_redirects=True)
        return self._pools[loop]

    async def _answer(self, call: Call[T]) -> T:
        return read_answer(call, (await self._send(call, stream=False)).content)

    async def _events(self, call: Call[T]) -> AsyncGenerator[T, None]:
        events = Events(call)
        async with aclosing(await self._send(call, stream=True)) as response:
            with transport_errors(IncompleteGenerationError, "the stream broke off"):
                async for chunk in response.aiter_bytes():
                    for event in events.feed(chunk):
                        yield event
        events.end()

    async def _send(self, call: Call[Any], *, stream: bool) -> httpx.Response:
        pool, retries = self._pool(), count()
        while True:
            with transport_errors(ConnectionFailedError, f"no answer from {self.base_url}"):
                response = await pool.send(self._request(pool, call), stream=stream)
                if response.is_success:
                    return response
                async with aclosing(response):
                    await response.aread()
            delay = retry_delay(response, next(retries), self.max_retries)
            if delay is None:
                raise error_of(response)
            await asyncio.sleep(delay)
