"""One JSON object on each line."""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tgi_trtllm._jobs.files.lines import read_lines, undecodable
from tgi_trtllm._jobs.files.row import ReadOptions, Row, digest_of, with_standard_names

_CURE = "JSONL has one whole JSON object on each line."


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path, options.encoding), 1):
        if text := line.strip():
            yield parse(text, f"line {number}", options)


def parse(text: str, place: str, options: ReadOptions) -> Row:
    found = undecodable(text, options.encoding) or _object_in(text)
    if isinstance(found, str):
        return Row(place, {}, digest_of(text), problem=found)
    return Row(place, with_standard_names(found, options.columns), digest_of(text))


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


def _object_in(text: str) -> dict[str, Any] | str:
    """Or what the text is instead."""
    if text.startswith("["):
        return f"a JSON array, not a JSON object. {_CURE} `jq -c '.[]'` converts an array."
    try:
        values = json.loads(text)
    except json.JSONDecodeError as error:
        return f"not JSON ({error.msg.removesuffix(' at')} at column {error.colno}). {_CURE}"
    except (RecursionError, ValueError) as error:
        return f"not JSON that can be read ({error})."
    return values if isinstance(values, dict) else f"not a JSON object. {_CURE}"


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
