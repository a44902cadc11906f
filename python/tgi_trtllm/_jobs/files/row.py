"""A row, and the column names that mean something."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

INPUT_COLUMNS = ("messages", "tokenized_prompt", "prompt")
"""Where a row has several, the first one counts."""
_ROW_COLUMNS = (*INPUT_COLUMNS, "sampling_params", "tools", "tool_choice")
OPENAI_COLUMNS = ("custom_id", "method", "url", "body")
"""Anywhere but in OpenAI's format, a `URL` or a `Body` is the user's own and keeps its name."""


class Row(NamedTuple):
    place: str
    """For messages, such as "line 7"."""
    values: dict[str, Any]


class Cell(str):
    """Text from a CSV file, which may just as well stand for a number or a date."""


def standard_names(names: Sequence[str], known: Sequence[str] = _ROW_COLUMNS) -> list[str]:
    """`Prompt` and ` PROMPT ` become `prompt`, unless there is a `prompt` already."""
    taken, standard = set(names), []
    for name in names:
        usual = name.strip().lower().replace(" ", "_")
        if usual in known and usual not in taken:
            taken.add(name := usual)
        standard.append(name)
    return standard


def with_standard_names(
    values: Mapping[str, T], known: Sequence[str] = _ROW_COLUMNS
) -> dict[str, T]:
    return dict(zip(standard_names(list(values), known), values.values(), strict=True))
