"""The lines of a text file."""

from collections.abc import Generator
from pathlib import Path

from tgi_trtllm._errors import UserError
from tgi_trtllm._text import open_text

_CURE = "Save the file as UTF-8, or give `batch` its encoding, such as --encoding cp1252."


def read_lines(path: Path, encoding: str | None) -> Generator[str, None, None]:
    """Each with its own line ending. Bad bytes become lone surrogates, for `undecodable`."""
    try:
        with open_text(path, encoding, errors="surrogateescape", newline="") as file:
            # Files that were joined have byte-order marks in the middle.
            yield from (line.lstrip("\ufeff") for line in file)
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Try cp1252 or utf-8.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not whole text ({error}). {_CURE}") from None


def undecodable(line: str, encoding: str | None) -> str | None:
    """What is wrong with a line that had bad bytes."""
    try:
        line.encode()
    except UnicodeError:
        return f"not {(encoding or 'utf-8').upper()} text. {_CURE}"
    return None
