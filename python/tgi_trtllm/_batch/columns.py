"""The columns that mean something to `batch`, and those that an input turns out to have."""

from pathlib import Path

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.row import ReadOptions, Row, with_standard_names

INPUT_COLUMNS = ("messages", "tokenized_prompt", "prompt")
"""Where a row has several, the first one counts."""
CHAT_COLUMNS = ("tools", "tool_choice")
ROW_COLUMNS = (*INPUT_COLUMNS, "sampling_params", *CHAT_COLUMNS)
MODEL_COLUMN = "model"
"""Names a row's adapter. In a job without adapters it is the user's own."""
OPENAI_COLUMNS = ("custom_id", "method", "url", "body")
"""Anywhere but in OpenAI's format, a `URL` or a `Body` is the user's own and keeps its name."""

_INT64 = range(-(2**63), 2**63)


def read_options(encoding: str | None = None, prompt_column: str | None = None) -> ReadOptions:
    usual = ("prompt", "messages", "tokenized_prompt")
    return ReadOptions((prompt_column,) if prompt_column else usual, ROW_COLUMNS, encoding)


class InputColumns:
    def __init__(self, path: Path, prompt_column: str | None) -> None:
        self._path = path
        self._inputs = (prompt_column,) if prompt_column else INPUT_COLUMNS
        self._chosen = prompt_column
        self.kinds: dict[str, set[type]] = {}
        """Each column in order of appearance, and the types of its values."""

    def add(self, row: Row) -> None:
        if row.problem:
            raise UserError(f"{self._path}, {row.place}: this is {row.problem}")
        for name, value in row.values.items():
            kinds = self.kinds.setdefault(name, set())
            if value is not None:
                kinds.add(str if type(value) is int and value not in _INT64 else type(value))

    def are_openais(self) -> bool:
        """False for rows with an input column. Raises if they are neither."""
        if any(name in self.kinds for name in self._inputs):
            return False
        bodies = with_standard_names(self.kinds, OPENAI_COLUMNS).get("body", ())
        if dict in bodies and not self._chosen:
            return True
        lacking = "`prompt` or `messages` column, nor the `body` of OpenAI's batch format"
        raise UserError(
            f"{self._path} has no {f'`{self._chosen}` column' if self._chosen else lacking}. Its "
            f"columns: {', '.join(list(self.kinds)[:20])}. Pick one with --prompt-column."
        )
