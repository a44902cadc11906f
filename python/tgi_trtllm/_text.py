"""Opens the text files that users give us, however their editor saved them."""

import json
from pathlib import Path
from typing import TextIO

_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")


def open_text(
    path: Path, encoding: str | None = None, *, errors: str = "strict", newline: str | None = None
) -> TextIO:
    """UTF-8, UTF-16 or UTF-32 unless `encoding` is given. A byte-order mark wins and is dropped."""
    found = encoding_of(path)
    chosen = found if encoding is None or found in _WITH_MARK else encoding
    return path.open(encoding=chosen, errors=errors, newline=newline)


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
