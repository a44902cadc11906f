"""One HTTP response, read in callbacks: a few microseconds for each TCP segment."""

from collections.abc import Callable

import httptools


class ResponseParser:
    """Takes one response in pieces cut anywhere, and passes its body on as it comes.

    httptools calls the `on_` methods.
    """

    def __init__(self, on_body: Callable[[bytes], None]) -> None:
        self.status = 0
        self.complete = False
        self.keep_alive = False
        self.on_body = on_body
        self._ends_at_eof = True
        self._parser = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> None:
        """Raises ValueError on anything but HTTP, and whatever `on_body` raises."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise ValueError(f"the answer is not HTTP/1 ({error})") from error

    def feed_eof(self) -> None:
        if self.status and self._ends_at_eof:
            self.complete = True

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() in (b"content-length", b"transfer-encoding"):
            self._ends_at_eof = False

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self.keep_alive = self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.complete = True
