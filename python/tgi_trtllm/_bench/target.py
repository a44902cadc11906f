"""A running server, and the untimed requests: finding its model, the warm-up, and a chat."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import httpx

from tgi_trtllm._bench.workload import Workload, chat_prompt
from tgi_trtllm._errors import UserError


class Target:
    def __init__(self, url: str, model: str | None, api_key: str | None, timeout: float) -> None:
        """`url` may be the server's root, its /v1, or one of the two routes."""
        root = re.sub(r"(/v1(/chat)?(/completions)?)?/*$", "", url)
        try:
            self.url = httpx.URL(f"{root}/v1/" if "://" in root else f"http://{root}/v1/")
        except httpx.InvalidURL as error:
            raise UserError(f"{url} is not a URL: {error}") from error
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise UserError(f"{url} is not a URL such as http://127.0.0.1:3000.")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise UserError("--api-key must be printable ASCII.")
        self.tls = self.url.scheme == "https"
        self.port = self.url.port or (443 if self.tls else 80)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = timeout
        self.model = model or self._first_model()

    def warm_up(self, workload: Workload) -> int:
        """Sends one small request. Returns the tokens that a chat takes besides its words."""
        roles = ["system", "user"] if workload.system_tokens else ["user"]
        messages = [{"role": role, "content": chat_prompt([])} for role in roles]
        items = messages if workload.chat else [workload.vocab_size - 1]
        body = replace(workload, output_tokens=2).body(self.model, items)
        answer = self._call("POST", _route(workload), body)
        if not workload.chat:
            return 0
        try:
            return int(answer["usage"]["prompt_tokens"])
        except (LookupError, TypeError) as error:
            raise UserError("The server reports no usage, which --chat needs.") from error

    def encode(
        self, workload: Workload, items: Sequence[bytes], session: str | None
    ) -> list[bytes]:
        """A streamed request in parts, so that turns share the memory of their history.

        `items` are the JSON of the prompt's token ids or messages, without brackets.
        """
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(workload.body(self.model, []) | stream, separators=(",", ":"))
        before, _, after = body.encode().rpartition(b"[]")
        listed = [part for item in items for part in (b",", item)][1:]
        parts = [before + b"[", *listed, b"]" + after]
        headers = {
            "Host": self.url.netloc.decode(),
            "Content-Type": "application/json",
            "Content-Length": sum(map(len, parts)),
            **({"X-Session-Id": session} if session else {}),
            **self._headers,
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        path = self.url.raw_path.decode() + _route(workload)
        return [f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode(), *parts]

    def events(self, route: str, body: dict[str, Any]) -> Iterator[str]:
        """The data of a stream's events. Closing the iterator cancels the request."""
        with self._open("POST", route, body) as response:
            rest = b""
            # `iter_lines` would also break at U+2028 and its like, which JSON may hold.
            for received in response.iter_bytes():
                *lines, rest = (rest + received).split(b"\n")
                for line in lines:
                    name, _, data = line.decode(errors="replace").partition(":")
                    if name == "data" and data.strip() != "[DONE]":
                        yield data

    def _first_model(self) -> str:
        try:
            return str(self._call("GET", "models", None)["data"][0]["id"])
        except (LookupError, TypeError) as error:
            raise UserError(f"{self.url}models lists no model. Name one with --model.") from error

    def _call(self, method: str, route: str, body: dict[str, Any] | None) -> Any:
        with self._open(method, route, body) as response:
            try:
                return json.loads(response.read())
            except ValueError as error:
                raise UserError(f"{response.url} did not answer with JSON.") from error

    @contextmanager
    def _open(
        self, method: str, route: str, body: dict[str, Any] | None
    ) -> Iterator[httpx.Response]:
        url = self.url.join(route)
        try:
            with httpx.stream(
                method,
                url,
                content=json.dumps(body) if body else None,
                headers=self._headers | {"Content-Type": "application/json"},
                timeout=self._timeout,
                trust_env=False,
            ) as response:
                if response.status_code != 200:
                    reason = response.read().decode(errors="replace").strip()[:400]
                    raise UserError(f"{url} answered {response.status_code}: {reason}")
                yield response
        except httpx.HTTPError as error:
            raise UserError(f"Cannot reach {url}: {error}. Is the server running?") from error


def _route(workload: Workload) -> str:
    return "chat/completions" if workload.chat else "completions"
