"""The server under test, and the untimed requests: finding its model, and the warm-up."""

import json
import re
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
        prompt = chat_prompt([]) if workload.chat else [workload.vocab_size - 1]
        body = replace(workload, output_tokens=2).body(self.model, prompt)
        answer = self._call("POST", _route(workload), body)
        if not workload.chat:
            return 0
        try:
            return int(answer["usage"]["prompt_tokens"])
        except (LookupError, TypeError) as error:
            raise UserError("The server reports no usage, which --chat needs.") from error

    def encode(self, workload: Workload, prompt: list[int] | str) -> bytes:
        """A streamed request, ready for the socket."""
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        body = json.dumps(workload.body(self.model, prompt) | stream, separators=(",", ":"))
        headers = {
            "Host": self.url.netloc.decode(),
            "Content-Type": "application/json",
            "Content-Length": len(body),
            **self._headers,
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        path = self.url.raw_path.decode() + _route(workload)
        return f"POST {path} HTTP/1.1\r\n{lines}\r\n{body}".encode()

    def _first_model(self) -> str:
        try:
            return str(self._call("GET", "models", None)["data"][0]["id"])
        except (LookupError, TypeError) as error:
            raise UserError(f"{self.url}models lists no model. Name one with --model.") from error

    def _call(self, method: str, route: str, body: dict[str, Any] | None) -> Any:
        url = self.url.join(route)
        try:
            response = httpx.request(
                method,
                url,
                json=body,
                headers=self._headers,
                timeout=self._timeout,
                trust_env=False,
            )
        except httpx.HTTPError as error:
            raise UserError(f"Cannot reach {url}: {error}. Is the server running?") from error
        if response.status_code != 200:
            raise UserError(f"{url} answered {response.status_code}: {response.text.strip()[:400]}")
        try:
            return response.json()
        except ValueError as error:
            raise UserError(f"{url} did not answer with JSON.") from error


def _route(workload: Workload) -> str:
    return "chat/completions" if workload.chat else "completions"
