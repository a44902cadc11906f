"""Lets callers pass arrays wherever a list will do."""

from typing import Any


def plain(value: Any) -> Any:
    """A NumPy, pandas, PyTorch or Arrow value as Python's own types, and any other as it is."""
    for method in ("to_pylist", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return value
