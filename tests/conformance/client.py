"""A running server, as the suite sees it."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

API_KEY = "conformance"


class Answer(NamedTuple):
    ids: list[int]
    logprobs: list[float]
    text: str
    finish_reason: str
    details: dict


class Backend:
    def __init__(self, server, setup):
        self.server, self.setup = server, setup
        self.http = server.http
        if API_KEY in setup.flags:
            self.http.headers["Authorization"] = f"Bearer {API_KEY}"
        self.info = self.http.get("/info").json()
        self.can = self.info["capabilities"]

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def events(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        lines = (line[5:].strip() for line in response.text.split("\n") if line.startswith("data:"))
        return [json.loads(line) for line in lines if line != "[DONE]"]

    def generate(self, prompt, max_new_tokens, **parameters):
        parameters = {"max_new_tokens": max_new_tokens, "details": True, **parameters}
        body = self.post("/generate", inputs=prompt, parameters=parameters)
        details = body["details"]
        ids, logprobs = ([token[key] for token in details["tokens"]] for key in ("id", "logprob"))
        return Answer(ids, logprobs, body["generated_text"], details["finish_reason"], details)

    def complete(self, prompt, max_tokens, **options):
        options = {"temperature": 0, **options}
        return self.post("/v1/completions", prompt=prompt, max_tokens=max_tokens, **options)

    def cached_tokens(self, prompt, **options):
        usage = self.complete(prompt, 1, **options)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def chat(self, text, max_tokens, **options):
        messages = [{"role": "user", "content": text}]
        options = {"temperature": 0, "max_tokens": max_tokens, **options}
        return self.post("/v1/chat/completions", messages=messages, **options)["choices"][0]

    def honours(self, capability, path, field, **body):
        """If the backend lacks the capability, checks that the field is refused by name."""
        if not self.can[capability]:
            response = self.http.post(path, json=body)
            assert response.status_code in (400, 422) and field in response.text, response.text
        return bool(self.can[capability])

    def open_request(self, path, **body):
        """Sends a request and reads nothing. Closing the socket abandons it."""
        content = json.dumps(body)
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
        head += f"Authorization: Bearer {API_KEY}\r\n"
        connection = socket.create_connection(("127.0.0.1", self.server.port))
        connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
        return connection

    def metrics(self):
        """By name, without `tgi_`."""
        lines = self.http.get("/metrics").text.splitlines()
        samples = (line[4:].rsplit(" ", 1) for line in lines if line.startswith("tgi_"))
        return {name: float(value) for name, value in samples}

    def metrics_when(self, condition):
        deadline = time.monotonic() + 60
        while not condition(metrics := self.metrics()):
            if time.monotonic() > deadline:
                pytest.fail(f"the metrics never came to it: {metrics}")
            time.sleep(0.02)
        return metrics

    def idle(self):
        gauges = ("queue_size", "batch_current_size", "batch_current_max_tokens")
        return self.metrics_when(lambda now: not any(now[name] for name in gauges))


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]
