"""The constructor and request building that the two clients share."""

from collections.abc import Mapping
from typing import Any

import httpx

from ._calls import Call
from ._serialization import encode

# Each stream holds a connection, and httpx would make the 101st wait.
NO_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=100)


class BaseClient:
    def __init__(
        self,
        base_url: str = "http://localhost:3000",
        headers: Mapping[str, str] | None = None,
        cookies: Mapping[str, str] | None = None,
        timeout: float | None = 600,
        *,
        api_key: str | None = None,
        max_retries: int = 2,
    ) -> None:
        """
        `timeout` is the seconds to wait for a connection, a whole answer or a stream's next event.
        `max_retries` counts further attempts after a 429 or a 503.
        """
        self.base_url = base_url
        self.headers = dict(headers or {})
        self.cookies = dict(cookies or {})
        self.timeout = timeout
        self.max_retries = max_retries
        if api_key is not None:
            self.headers["Authorization"] = f"Bearer {api_key}"
        self._prepare()

    def _prepare(self) -> None:
        raise NotImplementedError

    def _request(self, http: httpx.Client | httpx.AsyncClient, call: Call[Any]) -> httpx.Request:
        return http.build_request(
            "GET" if call.body is None else "POST",
            self.base_url.rstrip("/") + call.path if call.path else self.base_url,
            json=encode(call.body),
            headers=self.headers,
            cookies=self.cookies,
            timeout=self.timeout,
        )
