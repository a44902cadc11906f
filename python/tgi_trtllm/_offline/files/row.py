"""A row, and the column names that mean something."""

from collections.abc import Sequence
from typing import Any, NamedTuple

INPUT_COLUMNS = ("messages", "tokenized_prompt", "prompt")
"""Where a row has several, the first one counts."""
_KNOWN_COLUMNS = {
    *INPUT_COLUMNS,
    *("sampling_params", "tools", "tool_choice"),
    *("custom_id", "method", "url", "body"),
}


class Row(NamedTuple):
    place: str
    """For messages, such as "line 7"."""
    values: dict[str, Any]


class Cell(str):
    """Text from a CSV file, which may just as well stand for a number or a date."""


def standard_names(names: Sequence[str]) -> list[str]:
    """`Prompt` and ` PROMPT ` become `prompt`, unless there is a `prompt` already."""
    taken, standard = set(names), []
    for name in names:
        usual = name.strip().lower().replace(" ", "_")
        if usual in _KNOWN_COLUMNS and usual not in taken:
            taken.add(name := usual)
        standard.append(name)
    return standard
