"""One JSON object on each line."""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.row import Row, with_standard_names


def read(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, 1):
        if text := line.strip():
            values = _parse(text, f"{path}, line {number}")
            yield Row(f"line {number}", with_standard_names(values))


def write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    # A lone surrogate is written as the JSON escape that it was read from.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(dumps(row) + "\n" for row in rows)


def dumps(value: object) -> str:
    """Takes whatever a Parquet file can hold."""
    try:
        return _ENCODER.encode(value)
    except ValueError:
        return _ENCODER.encode(_finite(value))


def as_text(value: object) -> str:
    """For a cell that holds only text."""
    if isinstance(value, str):
        return value
    return dumps(value) if isinstance(value, dict | list | int | float) else _other(value)


def _parse(text: str, place: str) -> dict[str, Any]:
    cure = "JSONL has one whole JSON object on each line."
    if text.startswith("["):
        raise UserError(f"{place}: this is a JSON array. {cure} `jq -c '.[]'` converts an array.")
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UserError(f"{place}: this is not JSON ({cause}). {cure}") from None
    except (RecursionError, ValueError) as error:
        raise UserError(f"{place}: this JSON cannot be read ({error}).") from None
    if not isinstance(values, dict):
        raise UserError(f"{place}: this is not a JSON object. {cure}")
    return values


def _finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _other(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_other)
