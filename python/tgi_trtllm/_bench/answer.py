"""Times one streamed answer, in OpenAI's chat or completions format."""

import json
from array import array
from typing import Any

from tgi_trtllm._bench.http import ResponseParser

_decode = json.JSONDecoder().decode


class RequestFailed(Exception):
    pass


class TimedAnswer:
    def __init__(self, sent: float) -> None:
        self.sent = sent
        self.received = sent
        """When the latest bytes came."""
        self.arrivals = array("d")
        """When each event that holds tokens came."""
        self.usage: dict[str, Any] = {}
        self.response = ResponseParser(self._on_body)
        self._finished = False
        self._pending = b""

    def feed(self, data: bytes, now: float) -> None:
        self.received = now
        try:
            self.response.feed(data)
        except (ValueError, AttributeError, LookupError, TypeError) as error:
            raise RequestFailed(f"the response cannot be read: {error}") from error

    @property
    def output_tokens(self) -> int:
        """Only the server can count tokens, since an event may hold several."""
        return int(self.usage.get("completion_tokens") or len(self.arrivals))

    def check(self, input_tokens: int, output_tokens: int) -> None:
        if self.response.status != 200:
            body = self._pending.decode(errors="replace").strip()[:400]
            raise RequestFailed(f"status {self.response.status}: {body}")
        if not self._finished:
            raise RequestFailed("the stream ended without a finish reason")
        if self.output_tokens != output_tokens:
            raise RequestFailed(
                f"{self.output_tokens} tokens came back in place of {output_tokens}; "
                "the server must honour ignore_eos and have room for both lengths"
            )
        if (counted := self.usage.get("prompt_tokens", input_tokens)) < input_tokens:
            raise RequestFailed(f"the server read {counted} of the {input_tokens} input tokens")
        if not self.arrivals:  # Every token was a special one, or a part of a character.
            self.arrivals.append(self.received)

    def _on_body(self, data: bytes) -> None:
        if self.response.status != 200:
            self._pending += data
            return
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                self._on_event(_decode(payload.decode()))

    def _on_event(self, event: dict[str, Any]) -> None:
        if error := event.get("error"):
            raise RequestFailed(f"the stream ended with an error: {json.dumps(error)}")
        if usage := event.get("usage"):
            self.usage = usage
        if not (choices := event.get("choices")):
            return
        choice = choices[0]
        delta = choice.get("delta")
        if delta is None:
            text = choice.get("text")
        else:
            text = delta.get("content") or delta.get("reasoning") or delta.get("reasoning_content")
        if choice.get("finish_reason"):
            self._finished = True
        # A token may have no text, but an empty event that opens or closes the stream is no token.
        if text or not (self._finished or (not self.arrivals and delta and "role" in delta)):
            self.arrivals.append(self.received)
