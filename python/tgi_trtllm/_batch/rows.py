"""A row of a file or a dataset, as a task."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.row import INPUT_COLUMNS
from tgi_trtllm._offline.params import sampling_params
from tgi_trtllm._offline.tasks import Action, Event, Task, TaskMaker, refusal

_CHAT_COLUMNS = ("tools", "tool_choice")


class RowTasks:
    """A row's `sampling_params` are laid over `defaults`."""

    def __init__(
        self,
        defaults: Mapping[str, Any],
        action: Action = "answer",
        chat_options: Mapping[str, Any] | None = None,
        *,
        prompts_are_chats: bool = False,
        refused: tuple[str, ...] = (),
    ) -> None:
        """`refused` names the sampling parameters whose results the caller has no column for."""
        self._defaults = dict(defaults)
        self._action = action
        self._chat_options = dict(chat_options or {})
        self._prompts_are_chats = prompts_are_chats
        self._refused = refused
        self._usual = self._maker({}, {})

    def task(self, row: Mapping[str, Any]) -> Task | Event:
        try:
            return self._task(row)
        except UserError as error:
            return refusal(error)

    def _task(self, row: Mapping[str, Any]) -> Task:
        filled = (
            (name, value) for name in INPUT_COLUMNS if (value := _value(row, name)) is not None
        )
        column, prompt = next(filled, (None, None))
        if column is None:
            raise UserError("The row has no `prompt` or `messages`.")
        params = _value(row, "sampling_params")
        if not isinstance(params, Mapping | None):
            raise UserError('`sampling_params` must be an object, such as {"max_tokens": 50}.')
        chat = {name: value for name in _CHAT_COLUMNS if (value := _value(row, name)) is not None}
        maker = self._maker(params or {}, chat) if params or chat else self._usual
        if column == "messages":
            return maker.chat(prompt)
        # Chat datasets on the Hub often keep their messages under `prompt`.
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
            return maker.chat(prompt)
        if self._prompts_are_chats and isinstance(prompt, str):
            return maker.chat([{"role": "user", "content": prompt}])
        if chat:
            raise UserError("`tools` need `messages`, not a `prompt`.")
        return maker.prompt(str(prompt) if isinstance(prompt, str) else prompt)

    def _maker(self, given: Mapping[str, Any], chat: Mapping[str, Any]) -> TaskMaker:
        own = {name: value for name, value in given.items() if value is not None}
        # Ray's pipelines turn this off in vLLM, and still get their text from a later stage.
        own.pop("detokenize", None)
        params = sampling_params(self._defaults | own)
        if params.n not in (None, 1):
            raise UserError("`n` must be 1, because a row has one answer. Repeat the row instead.")
        for name in self._refused:
            if (value := getattr(params, name)) is not None and value is not False:
                raise UserError(f"`{name}` has no column. Use OpenAI's batch format to get it.")
        return TaskMaker(self._action, params, {**self._chat_options, **chat})


def _value(row: Mapping[str, Any], name: str) -> Any:
    """None for what is missing: NaN from pandas, a blank cell from CSV, or an empty list."""
    value = row.get(name)
    if isinstance(value, str) and name == "prompt":
        return value or None
    if isinstance(value, str) and not value.strip():
        return None
    value = _structure(value, name)
    is_nan = isinstance(value, float) and value != value
    return None if is_nan or (isinstance(value, list) and not value) else value


def _structure(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        try:
            return _without_nulls(value)
        except RecursionError:
            raise UserError(f"`{name}` is nested too deeply.") from None
    if name == "tool_choice" and not value.lstrip().startswith("{"):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        try:  # pandas writes lists to CSV in Python's notation.
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(f"`{name}` is text that is not JSON: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives each row the keys of all rows, with null for those that it lacked."""
    if isinstance(value, Mapping):
        return {
            key: _without_nulls(item)
            for key, item in value.items()
            if item is not None or key == "const"
        }
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list) and value and all(map(_is_map_entry, value)):
        return _without_nulls(dict(value))
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _is_map_entry(item: object) -> bool:
    """Arrow gives a map, which Spark writes for a dict, as a list of pairs."""
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str | int)
