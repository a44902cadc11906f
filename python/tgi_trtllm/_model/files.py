"""Reads a model's text files as editors on any system save them."""

import json
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._text import open_text

_LFS_POINTER = b"version https://git-lfs"


def read_text(path: Path) -> str:
    """Drops a byte-order mark, and turns every line ending into LF."""
    try:
        refuse_lfs_pointer(path)
        with open_text(path) as file:
            return file.read()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start}). Save it so.") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise UserError(f"{path} is not valid JSON: {error.msg} ({where}).") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def read_json_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UserError(
                f"{path} is a Git LFS pointer, not the file itself. "
                f"Run `git lfs pull` in {path.parent}."
            )
