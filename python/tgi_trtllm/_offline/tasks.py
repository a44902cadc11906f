"""What goes to the router, and what comes back. Both are plain data, so they can cross to Ray."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tgi_trtllm._errors import UserError
from tgi_trtllm._offline.params import SamplingParams

Action = Literal["answer", "stream"]
Event = dict[str, Any]
"""`Event` of router/src/serving/in_process.rs; `kind` names the variant."""


class Task(NamedTuple):
    action: str
    """An `Action`, or the path of a route."""
    body: str
    source: Any = None
    """Text or token ids. None means the messages in the body."""
    prompt_logprobs: bool = False


class TaskMaker:
    """Encodes the options once, however many prompts share them."""

    def __init__(
        self, action: Action, params: SamplingParams, chat: Mapping[str, Any] | None = None
    ) -> None:
        fields = {name: value for name, value in vars(params).items() if value is not None}
        self._action = action
        # vLLM's callers ask with a count, which may be 0.
        self._prompt_logprobs = fields.pop("prompt_logprobs", False) is not False
        if (top := fields.pop("logprobs", False)) is not False:
            fields |= {"logprobs": True, "top_logprobs": 0 if top is True else top}
        self._head = to_json(fields | dict(chat or {}) | {"messages": None}).removesuffix("null}")
        self._without_messages = self._head + "[]}"

    def prompt(self, prompt: object) -> Task:
        source = [None] if prompt is None else _plain(prompt)
        return Task(self._action, self._without_messages, source, self._prompt_logprobs)

    def chat(self, messages: object) -> Task:
        body = f"{self._head}{to_json(messages)}}}"
        return Task(self._action, body, None, self._prompt_logprobs)


def refusal(message: object) -> Event:
    return {"kind": "refused", "message": str(message)}


def generated_tokens(event: Event) -> int:
    return sum(len(output["token_ids"]) for output in event.get("outputs", ()))


def to_json(value: object) -> str:
    try:
        return _ENCODER.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"A request can hold only what JSON can: {error}") from None


def _plain(value: Any) -> Any:
    """Arrays and tensors as lists. Bytes are wrapped, or they would pass for token ids."""
    if isinstance(value, bytes | bytearray):
        return [value]
    return value.tolist() if hasattr(value, "tolist") else value


def _jsonable(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | set | frozenset) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"it has no {type(value).__name__}")


_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_jsonable)
