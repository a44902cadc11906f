"""Just enough of HTTP/1.1 to read a streamed response in a few microseconds for each segment."""

from collections.abc import Callable


class ResponseParser:
    """Takes one response in pieces cut anywhere, and passes its body on as it comes."""

    def __init__(self, on_body: Callable[[bytes], None]) -> None:
        self.status = 0
        self.complete = False
        self.keep_alive = True
        self._on_body = on_body
        self._pending = b""
        self._chunked = False
        self._remaining: int | None = None
        """Of a body with a Content-Length."""

    def feed(self, data: bytes) -> None:
        """Raises ValueError on anything but HTTP."""
        data = self._pending + data
        if not self.status:
            head, found, data = data.partition(b"\r\n\r\n")
            if not b"HTTP/1.".startswith(head[:7]):
                raise ValueError("the answer is not HTTP/1")
            if not found:
                self._pending = head
                return
            self._read_head(head)
        self._pending = self._read_chunks(data) if self._chunked else self._read_plain(data)

    def feed_eof(self) -> None:
        if self.status and not self._chunked and self._remaining is None:
            self.complete = True

    def _read_head(self, head: bytes) -> None:
        status_line, *lines = head.lower().split(b"\r\n")
        version, status = status_line.split()[:2]
        self.status = int(status)
        headers = {name: value.strip() for name, _, value in (x.partition(b":") for x in lines)}
        self._chunked = b"chunked" in headers.get(b"transfer-encoding", b"")
        if b"content-length" in headers:
            self._remaining = int(headers[b"content-length"])
        self.keep_alive = version == b"http/1.1" and headers.get(b"connection") != b"close"

    def _read_plain(self, data: bytes) -> bytes:
        self._on_body(data)
        if self._remaining is not None:
            self._remaining -= len(data)
            self.complete = self._remaining <= 0
        return b""

    def _read_chunks(self, data: bytes) -> bytes:
        """Returns the start of a chunk that has not all come."""
        position = 0
        while (line_end := data.find(b"\r\n", position)) >= 0:
            size = int(data[position:line_end].partition(b";")[0], 16)
            if size == 0:
                self.complete = data.find(b"\r\n\r\n", line_end) >= 0
                break
            end = line_end + 2 + size
            if end + 2 > len(data):
                break
            self._on_body(data[line_end + 2 : end])
            position = end + 2
        return data[position:]
