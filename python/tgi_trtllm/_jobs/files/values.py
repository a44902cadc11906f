"""Gives a nested value the form that it would have had in JSON, whatever format held it."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._plain import plain


def from_text(text: str, name: str) -> Any:
    """For a column of lists or objects in CSV, whose cells hold only text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        try:  # pandas writes lists to CSV in Python's notation.
            return ast.literal_eval(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(f"`{name}` is text that is not JSON: {error}") from None


def from_arrow(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, with null for those it lacked.

    So nulls are dropped, but for a schema's `const`, where dropping one would allow any value.
    """
    if isinstance(value, Mapping):
        kept = ((key, item) for key, item in value.items() if item is not None or key == "const")
        return {key: from_arrow(item) for key, item in kept}
    value = plain(value)
    if not isinstance(value, list):
        return value
    if value and all(map(_is_map_entry, value)):
        return from_arrow(dict(value))
    return [from_arrow(item) for item in value]


def _is_map_entry(item: object) -> bool:
    """Arrow gives a map, which Spark writes for a dict, as a list of pairs."""
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str | int)
