"""What goes to the router. A task is plain data, so it can cross to Ray."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from tgi_trtllm._errors import UserError
from tgi_trtllm._offline.params import SamplingParams
from tgi_trtllm._offline.pictures import with_data_urls
from tgi_trtllm._plain import plain

Action = Literal["answer", "stream"]


class Task(NamedTuple):
    action: str
    """An `Action`, or the path of a route."""
    body: str
    prompt: Any = None
    """Text or token ids. None means the messages in the body."""
    prompt_logprobs: bool = False


class TaskMaker:
    """Makes chat requests. Prompts that are not chats all share one body."""

    def __init__(
        self, action: Action, params: SamplingParams, chat: Mapping[str, Any] | None = None
    ) -> None:
        fields = {name: value for name, value in vars(params).items() if value is not None}
        self._action = action
        # vLLM's callers ask with a count, which may be 0.
        self._prompt_logprobs = fields.pop("prompt_logprobs", False) is not False
        if (top := fields.pop("logprobs", False)) is not False:
            fields |= {"logprobs": True, "top_logprobs": 0 if top is True else top}
        self._fields = fields | dict(chat or {})
        self._without_messages = self._body([])

    def prompt(self, prompt: object) -> Task:
        # In a list these are refused. As they are, they would pass for a chat and for token ids.
        misleads = prompt is None or isinstance(prompt, bytes | bytearray)
        given = [prompt] if misleads else plain(prompt)
        return Task(self._action, self._without_messages, given, self._prompt_logprobs)

    def chat(self, messages: object) -> Task:
        return Task(self._action, self._body(with_data_urls(messages)), None, self._prompt_logprobs)

    def _body(self, messages: object) -> str:
        return to_json(self._fields | {"messages": messages})


def to_json(value: object) -> str:
    try:
        return _ENCODER.encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"A request can hold only what JSON can: {error}") from None


def _jsonable(value: Any) -> Any:
    if (listed := plain(value)) is not value:
        return listed
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | set | frozenset) and not isinstance(value, bytes | bytearray):
        return list(value)
    raise TypeError(f"it has no {type(value).__name__}")


_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=_jsonable)
