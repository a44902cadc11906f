"""The client that blocks."""

import time
from collections.abc import Callable, Generator
from contextlib import closing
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


def _whole(build: Callable[Concatenate[Any, P], Call[T]]) -> "Callable[Concatenate[Client, P], T]":
    @wraps(build)
    def method(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return client._answer(build(client, *args, **kwargs))

    return method


def _streamed(
    build: Callable[Concatenate[Any, P], Call[T]],
) -> "Callable[Concatenate[Client, P], Generator[T, None, None]]":
    @wraps(build)
    def method(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T, None, None]:
        return client._events(build(client, *args, **kwargs))

    return method


class Client(BaseClient):
    """Talks to one server, and may be shared between threads."""

    generate = _whole(Calls.generate)
    generate_stream = _streamed(Calls.generate_stream)
    tokenize = _whole(Calls.tokenize)
    info = _whole(Calls.info)

    @overload
    def chat(
        self,
        messages: Messages,
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> ChatComplete: ...

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatOptions]
    ) -> Generator[ChatCompletionChunk, None, None]: ...

    def chat(
        self, messages: Messages, *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> ChatComplete | Generator[ChatCompletionChunk, None, None]:
        """Answers a conversation. Closing a stream cancels the request."""
        if stream:
            return self._events(chat_call(ChatCompletionChunk, messages, stream, options))
        return self._answer(chat_call(ChatComplete, messages, stream, options))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prepare(self) -> None:
        self._http = httpx.Client(limits=NO_LIMITS, follow_redirects=True)

    def _answer(self, call: Call[T]) -> T:
        return read_answer(call, self._send(call, stream=False).content)

    def _events(self, call: Call[T]) -> Generator[T, None, None]:
        events = Events(call)
        with (
            closing(self._send(call, stream=True)) as response,
            transport_errors(IncompleteGenerationError, "the stream broke off"),
        ):
            for chunk in response.iter_bytes():
                yield from events.feed(chunk)
        events.end()

    def _send(self, call: Call[Any], *, stream: bool) -> httpx.Response:
        retries = count()
        while True:
            with transport_errors(ConnectionFailedError, f"no answer from {self.base_url}"):
                response = self._http.send(self._request(self._http, call), stream=stream)
                if response.is_success:
                    return response
                with closing(response):
                    response.read()
            delay = retry_delay(response, next(retries), self.max_retries)
            if delay is None:
                raise error_of(response)
            time.sleep(delay)
