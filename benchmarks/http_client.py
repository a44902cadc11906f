"""An HTTP client for loopback that does almost nothing for each event.

On a small machine the load generator shares the server's cores, and a full client would take most
of them. This one only appends what it reads, and leaves parsing until a response is complete.
"""

import asyncio
import re
import resource
from typing import NamedTuple

_LENGTH = re.compile(rb"(?i)\r\ncontent-length: *(\d+)")
_LAST_CHUNK = b"\r\n0\r\n\r\n"
# Shared by every connection: asyncio would otherwise allocate 256 KiB for each read.
_SCRATCH = memoryview(bytearray(1 << 18))


class Response(NamedTuple):
    status: int
    body: bytes


def allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))


def post(path: str, body: bytes) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


class Connection(asyncio.BufferedProtocol):
    """Carries one request at a time, and stays open between them."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._received = bytearray()
        self._head_size = 0
        self._size: int | None = None
        self._response: asyncio.Future[Response] | None = None

    @classmethod
    async def open(cls, port: int) -> "Connection":
        _, connection = await asyncio.get_running_loop().create_connection(cls, "127.0.0.1", port)
        return connection

    def send(self, request: bytes) -> "asyncio.Future[Response]":
        """The future fails with ConnectionError if the response stops before its end."""
        self._received.clear()
        self._head_size = 0
        self._response = asyncio.get_running_loop().create_future()
        if self._transport.is_closing():
            self.connection_lost(None)
        else:
            self._transport.write(request)
        return self._response

    def close(self) -> None:
        if self._response is not None:
            self._response.cancel()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if self._response is not None and not self._response.done():
            self._response.set_exception(ConnectionError(f"closed after {self._received[-200:]}"))

    def get_buffer(self, size_hint: int) -> memoryview:
        return _SCRATCH

    def buffer_updated(self, size: int) -> None:
        received = self._received
        received += _SCRATCH[:size]
        if not self._head_size and not self._read_head():
            return
        if received.endswith(_LAST_CHUNK) if self._size is None else len(received) >= self._size:
            self._finish()

    def _read_head(self) -> bool:
        end = self._received.find(b"\r\n\r\n")
        if end < 0:
            return False
        self._head_size = end + 4
        length = _LENGTH.search(self._received, 0, end)
        self._size = self._head_size + int(length[1]) if length else None
        return True

    def _finish(self) -> None:
        if self._response is not None and not self._response.done():
            body = bytes(self._received[self._head_size :])
            status = int(self._received[9:12])
            self._response.set_result(Response(status, body if self._size else _joined(body)))


def _joined(chunks: bytes) -> bytes:
    pieces, at = [], 0
    while True:
        line_end = chunks.index(b"\r\n", at)
        size = int(chunks[at:line_end], 16)
        if size == 0:
            return b"".join(pieces)
        at = line_end + 2 + size + 2
        pieces.append(chunks[line_end + 2 : at - 2])
