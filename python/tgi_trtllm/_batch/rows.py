"""A row of a file or a dataset, as a task."""

from collections.abc import Mapping
from typing import Any

from tgi_trtllm._batch.columns import CHAT_COLUMNS, INPUT_COLUMNS, MODEL_COLUMN
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.values import from_text
from tgi_trtllm._offline.events import Refused
from tgi_trtllm._offline.params import sampling_params
from tgi_trtllm._offline.tasks import Action, Task, TaskMaker
from tgi_trtllm._plain import plain


class RowTasks:
    """A row's `sampling_params` are laid over `defaults`."""

    def __init__(
        self,
        defaults: Mapping[str, Any],
        action: Action = "answer",
        chat_options: Mapping[str, Any] | None = None,
        *,
        prompts_are_chats: bool = False,
        has_adapters: bool = False,
        refused: tuple[str, ...] = (),
    ) -> None:
        """`refused` names the sampling parameters whose results the caller has no column for."""
        self._defaults = dict(defaults)
        self._action = action
        self._chat_options = dict(chat_options or {})
        self._prompts_are_chats = prompts_are_chats
        self._has_adapters = has_adapters
        self._refused = refused
        self._usual = self._maker({}, {})

    def task(self, row: Mapping[str, Any]) -> Task | Refused:
        try:
            return self._task(row)
        except UserError as error:
            return Refused(str(error))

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
        chat = {name: value for name in CHAT_COLUMNS if (value := _value(row, name)) is not None}
        model = _value(row, MODEL_COLUMN) if self._has_adapters else None
        others = chat if model is None else chat | {"model": model}
        maker = self._maker(params or {}, others) if params or others else self._usual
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
    value = plain(row.get(name))
    if isinstance(value, str):
        if name == "prompt":
            return value or None
        if not value.strip():
            return None
        if name == MODEL_COLUMN:
            return value.strip()
        if name != "tool_choice" or value.lstrip().startswith("{"):
            value = from_text(value, name)
    is_nan = isinstance(value, float) and value != value
    return None if is_nan or (isinstance(value, list) and not value) else value
