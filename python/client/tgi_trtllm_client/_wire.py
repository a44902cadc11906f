"""Reading answers and event streams, and deciding when to try again."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Generic, TypeVar

import httpx

from . import errors
from ._calls import Call

T = TypeVar("T")

FIRST_DELAY = 0.5
LONGEST_DELAY = 30.0


def retry_delay(response: httpx.Response, retries: int, max_retries: int) -> float | None:
    """Seconds to wait, or None to give up. Both statuses mean that no answer was begun."""
    if response.status_code not in (429, 503) or retries >= max_retries:
        return None
    delay = FIRST_DELAY * 2.0 ** min(retries, 16)
    with suppress(KeyError, ValueError):
        delay = max(delay, float(response.headers["retry-after"]))
    # Clients that were refused together must not come back together.
    return min(delay, LONGEST_DELAY) * random.uniform(1, 1.5)


def error_of(response: httpx.Response) -> errors.Error:
    try:
        return errors.parse_error(response.status_code, response.json())
    except ValueError:
        return errors.parse_error(response.status_code, response.text.strip())


@contextmanager
def transport_errors(broken: type[errors.Error], context: str) -> Iterator[None]:
    try:
        yield
    except httpx.TimeoutException as error:
        raise errors.RequestTimeoutError(f"{context}: timed out") from error
    except httpx.RequestError as error:
        raise broken(f"{context}: {str(error) or type(error).__name__}") from error


def read_answer(call: Call[T], data: bytes) -> T:
    try:
        payload = json.loads(data)
        if isinstance(payload, dict) and "error" in payload:
            raise errors.parse_error(200, payload)
        return call.read(payload)
    except (LookupError, TypeError, ValueError) as error:
        raise errors.UnknownError(f"cannot read the answer {data[:200]!r}: {error}") from error


class Events(Generic[T]):
    """Splits bytes into events. httpx's `iter_lines` would also split at U+2028 inside a token."""

    def __init__(self, call: Call[T]) -> None:
        self._call = call
        self._unfinished_line = bytearray()
        self._complete = False

    def feed(self, chunk: bytes) -> Iterator[T]:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            field, _, data = bytes(self._unfinished_line + end).partition(b":")
            self._unfinished_line.clear()
            if field != b"data":
                continue
            if data.strip() == b"[DONE]":
                self._complete = True
                continue
            event = read_answer(self._call, data)
            self._complete |= getattr(event, "generated_text", None) is not None
            yield event
        self._unfinished_line += rest

    def end(self) -> None:
        if not self._complete:
            raise errors.IncompleteGenerationError("the stream ended before its last event")
