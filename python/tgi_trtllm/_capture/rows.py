"""From the input's rows to token ids and loss masks."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tgi_trtllm import _native
from tgi_trtllm._capture.result import Skipped
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files import jsonl
from tgi_trtllm._jobs.files.row import Cell, ReadOptions, Row
from tgi_trtllm._jobs.files.values import from_arrow, from_text
from tgi_trtllm._jobs.input import JobInput
from tgi_trtllm._plain import plain

RowSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_KINDS = ("prompt", "messages", "input_ids", "prompt_token_ids")
READ_OPTIONS = ReadOptions(_KINDS, ("tools", "chat_template_kwargs", "loss_mask"))


class BadRow(Exception):
    """Says why one row cannot be captured."""


class TokenizedRow(NamedTuple):
    number: int
    """Its place in the input, from 0."""
    ids: NDArray[np.int64]
    loss_mask: NDArray[np.int64]


def open_input(source: RowSource) -> JobInput:
    if isinstance(source, str | os.PathLike):
        return JobInput(Path(source).expanduser(), READ_OPTIONS)
    try:
        lines = [json.dumps(row, default=_as_json) for row in source]
    except (TypeError, ValueError) as error:
        raise UserError(f"Every row must be a dict of JSON values: {error}") from error
    return JobInput(lines, READ_OPTIONS)


def _as_json(value: Any) -> Any:
    if (converted := plain(value)) is value:
        raise TypeError(f"one holds a {type(value).__name__}")
    return converted


class RowTokenizer:
    def __init__(self, description: Mapping[str, Any]) -> None:
        """`description` is what the router would be told, so the ids are the server's."""
        self._description = description

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_str(self._description["tokenizer_json"])

    @cached_property
    def _transcripts(self) -> _native.TranscriptEncoder:
        return _native.TranscriptEncoder(dict(self._description))

    def encode(self, number: int, row: Row) -> TokenizedRow | Skipped:
        try:
            ids, mask = self._encode(_values(row))
        except BadRow as error:
            return Skipped(number, str(error))
        if not ids:
            return Skipped(number, "it has no tokens")
        return TokenizedRow(number, np.array(ids, dtype=np.int64), np.array(mask, dtype=np.int64))

    def _encode(self, row: dict[str, Any]) -> tuple[list[int], list[int]]:
        kinds = [kind for kind in _KINDS if row.get(kind) is not None]
        if len(kinds) != 1:
            raise BadRow("it needs exactly one of prompt, messages and input_ids")
        value, mask = row[kinds[0]], None
        if kinds == ["messages"]:
            ids, mask = self._chat(row)
        elif kinds == ["prompt"]:
            if not isinstance(value, str):
                raise BadRow("prompt must be a string")
            ids = self._tokenizer.encode(_unicode(value)).ids
        elif isinstance(value, list) and all(type(id) is int and 0 <= id < 2**31 for id in value):
            ids = value
        else:
            raise BadRow(f"{kinds[0]} must be a list of token ids")
        if (given := row.get("loss_mask")) is None:
            return ids, mask or [1] * len(ids)
        if (
            not isinstance(given, list)
            or len(given) != len(ids)
            or any(b not in (0, 1) for b in given)
        ):
            raise BadRow(f"loss_mask must have a 0 or 1 for each of its {len(ids)} tokens")
        return ids, given

    def _chat(self, row: dict[str, Any]) -> tuple[list[int], list[int]]:
        if not self._description["chat_templates"]:
            raise BadRow("the model has no chat template: pass --chat-template")
        variables = row.get("chat_template_kwargs") or {}
        if isinstance(variables, dict) and "continue_final_message" in variables:
            raise BadRow("chat_template_kwargs cannot set continue_final_message")
        request = {
            "messages": _each(row["messages"], _as_openai_message),
            "tools": _each(row.get("tools") or None, _as_function),
            "chat_template_kwargs": variables,
        }
        body, transcripts = _unicode(jsonl.dumps(request)), self._transcripts
        try:
            ids, by_assistant = transcripts.encode(body)
        except UserError as error:
            if str(error).startswith("`messages["):
                form = "Each message needs a role, and text or tool calls in OpenAI's form"
                raise BadRow(f"{error}. {form}") from None
            raise BadRow(str(error)) from None
        return ids, list(map(int, by_assistant))


def _unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRow("its text has a lone surrogate, which is not Unicode") from None
    return text


def _each(items: Any, convert: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    """What is not a list of objects is left for the router to refuse."""
    if not isinstance(items, list):
        return items
    return [convert(item) if isinstance(item, dict) else item for item in items]


def _as_openai_message(message: dict[str, Any]) -> dict[str, Any]:
    """Data sets that were made for transformers' templates have `thinking`, and bare functions."""
    return message | {
        "reasoning": message.get("reasoning") or message.get("thinking"),
        "tool_calls": _each(message.get("tool_calls"), _as_function),
    }


def _as_function(item: dict[str, Any]) -> dict[str, Any]:
    if "function" in item:
        return item
    outer = {"type": "function"} | {key: item[key] for key in ("type", "id") if key in item}
    return outer | {"function": {key: item[key] for key in item if key not in outer}}


def _values(row: Row) -> dict[str, Any]:
    """The columns that capture reads, as JSONL would have held them."""
    if row.problem:
        raise BadRow(f"it is {row.problem}")
    values = {name: row.values[name] for name in READ_OPTIONS.columns if name in row.values}
    if row.batch is not None:
        return dict(from_arrow(values))
    try:
        return {name: _parsed(value, name) for name, value in values.items()}
    except UserError as error:
        raise BadRow(str(error)) from None


def _parsed(value: Any, name: str) -> Any:
    if not isinstance(value, Cell):
        return value
    if name == "prompt":
        return value or None
    return from_text(value, name) if value.strip() else None
