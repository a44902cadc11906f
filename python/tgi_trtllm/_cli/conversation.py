"""The messages of `tgi-trtllm chat`, and the stream of each answer."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tgi_trtllm._bench.target import Target
from tgi_trtllm._errors import UserError

SILENCE_SECONDS = 600


class Piece(NamedTuple):
    content: str
    reasoning: str
    finish_reason: str | None


class Conversation:
    def __init__(self, target: Target, system: str | None, fields: Mapping[str, Any]) -> None:
        """`fields` go into every request, unless they are None."""
        self._target = target
        self._fields = {name: value for name, value in fields.items() if value is not None}
        self._start = [{"role": "system", "content": system}] if system else []
        self._messages = self._start

    def clear(self) -> None:
        self._messages = self._start

    def say(self, text: str) -> Iterator[Piece]:
        """A turn is kept once some answer has come, so a refused message can be sent again."""
        asked = [*self._messages, {"role": "user", "content": text}]
        body = {"model": self._target.model, "messages": asked, "stream": True} | self._fields
        answer, is_finished = {"role": "assistant", "content": ""}, False
        for data in self._target.events("chat/completions", body):
            for piece in _pieces(data):
                is_finished = is_finished or piece.finish_reason is not None
                if piece.content or is_finished:
                    answer["content"] += piece.content
                    self._messages = [*asked, answer]
                yield piece
        if not is_finished:
            raise UserError("The server ended the stream before the answer was finished.")


def _pieces(data: str) -> list[Piece]:
    try:
        chunk = json.loads(data)
        if error := chunk.get("error"):
            reason = error.get("message") if isinstance(error, dict) else error
            raise UserError(f"The answer failed: {reason}")
        return [_piece(choice) for choice in chunk["choices"]]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"The server sent something other than a chunk: {data[:200]}") from error


def _piece(choice: dict[str, Any]) -> Piece:
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
    return Piece(delta.get("content") or "", reasoning, choice.get("finish_reason"))
