"""The lines of a text file, however it was saved."""

import codecs
from collections.abc import Generator
from pathlib import Path

from tgi_trtllm._errors import UserError

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_lines(path: Path, encoding: str | None) -> Generator[str, None, None]:
    """Every line ending reads as LF. A byte-order mark wins over `encoding`."""
    encoding = _encoding_of(path, encoding)
    number = 0
    try:
        # Bad bytes become lone surrogates, which tells on which line they are.
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for line in file:
                if not line.isascii():
                    line.encode()
                number += 1
                # Files that were joined have byte-order marks in the middle.
                yield line.lstrip("\ufeff")
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Try cp1252 or utf-8.") from None
    except UnicodeError:
        raise UserError(
            f"{path}, line {number + 1}: this is not {encoding.removesuffix('-sig').upper()} text. "
            "Save the file as UTF-8, or name its encoding, such as --encoding cp1252."
        ) from None


def _encoding_of(path: Path, given: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if given is None and len(start) == 4:
        if start[1::2] == b"\0\0":
            return "utf-16-le"
        if start[::2] == b"\0\0":
            return "utf-16-be"
    return given or "utf-8"
