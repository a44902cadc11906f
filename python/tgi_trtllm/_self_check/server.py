"""A server in a process of its own, on loopback."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

_ANSWER_SECONDS = 300
_STOP_SECONDS = 60
_LOG_LINES = 15


class Refused(Exception):
    """The server says that it cannot do this, which is no fault."""


class Wrong(Exception):
    pass


@dataclass(frozen=True)
class Server:
    port: int
    key: str

    def call(self, path: str, body: dict[str, Any] | None = None) -> str:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=_ANSWER_SECONDS)
        try:
            method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, content, {"Authorization": f"Bearer {self.key}"})
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if response.status == 400:
            raise Refused(json.loads(text)["error"]["message"])
        if response.status != 200:
            raise Wrong(f"status {response.status}: {text}")
        return text

    def info(self) -> Any:
        return json.loads(self.call("/info"))

    def count(self, metric: str) -> int:
        values = re.findall(rf"^{metric}(?:{{.*}})? (\S+)$", self.call("/metrics"), re.MULTILINE)
        return int(sum(map(float, values)))

    def complete(self, prompt: Sequence[int], count: int, **options: Any) -> dict[str, Any]:
        """The one choice, with `cached`: how many of the prompt's tokens were reused."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "return_token_ids": True}
        answer = json.loads(self.call("/v1/completions", body | options))
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return {**answer["choices"][0], "cached": cached}


@contextmanager
def serving(flags: Sequence[str], log: Path, optional: str | None = None) -> Iterator[Server]:
    """Waits as long as the start takes, since it may build an engine. It may refuse the flag
    `optional` by name."""
    key = secrets.token_hex()
    address = ["--hostname", "127.0.0.1", "--port", "0"]
    command = [sys.executable, "-m", "tgi_trtllm", "serve", *flags, *address]
    variables = os.environ | {"API_KEY": key, "LOG_LEVEL": "info"}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        while not (ready := re.search(r"Ready at http://127\.0\.0\.1:(\d+)", _read(log))):
            if process.poll() is not None:
                last = _read(log).strip().rpartition("\n")[2]
                if optional and optional in last:
                    raise Refused(last)
                raise Wrong(f"the server did not start. Its log ends:\n{log_tail(log)}")
            time.sleep(0.1)
        yield Server(int(ready[1]), key)
    finally:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()


def build_engine(flags: Sequence[str], log: Path) -> None:
    command = [sys.executable, "-m", "tgi_trtllm", "build-engine", *flags]
    with log.open("w") as output:
        status = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    if status:
        raise Wrong(f"the engine was not built. The log ends:\n{log_tail(log)}")


def log_tail(log: Path) -> str:
    return "\n".join(f"    {line}" for line in _read(log).splitlines()[-_LOG_LINES:])


def _read(log: Path) -> str:
    return log.read_text(errors="replace")
