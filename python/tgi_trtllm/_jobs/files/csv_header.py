"""Finds a CSV file's header and delimiter, under any title lines, or says why it cannot."""

import csv
import string
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.row import standard_names

MOST_TITLE_LINES = 50
FENCE = "```"
"""Around a table that was copied from a chat."""

_DELIMITERS = ",;\t|"
# A file of one column has none, so a comma in it is part of the text.
_NO_DELIMITER = "\x1f"
_ROWS_COMPARED = 3


class Header(NamedTuple):
    start: int
    """The index of its first line."""
    end: int
    """The index after its last line: a name may wrap inside its cell."""
    delimiter: str
    padded: bool
    """A space follows each delimiter."""
    cells: list[str]


def find_header(path: Path, lines: list[str], wanted: Sequence[str]) -> Header:
    """The line that names one of the `wanted` columns, if all above it can only be a title."""
    candidates = [
        header
        for index in range(len(lines))
        for delimiter in _DELIMITERS
        if (header := _parse(lines, index, delimiter)) and _names_any(header, wanted)
    ]
    if not candidates:
        raise _no_header(path, lines, wanted, None)
    first = candidates[0]
    for later in candidates:
        if _heads_a_wider_table(later, first, lines):
            if not _is_title_of(first, later, lines):
                raise UserError(
                    f"{path}: line {first.start + 1} and line {later.start + 1} both look like the "
                    "header. Delete the lines above the header, or put quotes around the text in "
                    f"line {later.start + 1}."
                )
            _require_title_above(path, lines, wanted, later, but=first.start)
            return later
    if len(first.cells) == 1:
        first = first._replace(delimiter=_NO_DELIMITER)
    _require_title_above(path, lines, wanted, first)
    return first


def is_blank(line: str) -> bool:
    return not line.strip(_DELIMITERS + string.whitespace + '"')


def _parse(lines: list[str], index: int, delimiter: str) -> Header | None:
    reader = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True)
    try:
        cells = next(reader)
        padded = next(csv.reader(lines[index:], delimiter=delimiter))[1:] != cells[1:]
    except csv.Error:
        return None
    return Header(index, index + reader.line_num, delimiter, padded, cells)


def _names_any(header: Header, wanted: Sequence[str]) -> bool:
    return any(name.strip() in wanted for name in standard_names(header.cells, wanted))


def _width(cells: list[str]) -> int:
    """Without the empty cells that a spreadsheet pads a line with."""
    return max((count for count, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _cell_counts_below(header: Header, lines: list[str]) -> set[int]:
    below = lines[header.end :]
    rows = csv.reader(below, delimiter=header.delimiter, skipinitialspace=header.padded)
    filled = (cells for cells in rows if "".join(cells).strip() not in ("", FENCE))
    try:
        return {len(cells) for cells in islice(filled, _ROWS_COMPARED)}
    except csv.Error:
        return {0}


def _heads_a_wider_table(later: Header, first: Header, lines: list[str]) -> bool:
    """It is too wide for a row under `first`, and the rows under it are as wide as it is."""
    room = _width(first.cells) if later.delimiter == first.delimiter else 1
    if later.start < first.end or _width(later.cells) <= room:
        return False
    return _cell_counts_below(later, lines) == {len(later.cells)}


def _is_title_of(first: Header, later: Header, lines: list[str]) -> bool:
    """Only blank lines lie between them, or else the table is not split as `first` is."""
    between = lines[first.end : later.start]
    if between:
        return all(map(is_blank, between))
    return first.delimiter != later.delimiter and len(first.cells) > 1


def _require_title_above(
    path: Path, lines: list[str], wanted: Sequence[str], header: Header, but: int | None = None
) -> None:
    """Otherwise `header` may be a data row that happens to hold a column's name."""
    above = [
        index
        for index, line in enumerate(lines[: header.start])
        if index != but and not is_blank(line) and not line.startswith((FENCE, "sep="))
    ]
    if not above:
        return
    width = _width(header.cells)
    parsed = (_parse(lines[: header.start], index, header.delimiter) for index in above)
    as_wide = [line for line in parsed if line and _width(line.cells) >= width]
    # A blank line sets one line apart as a title, unless the rows have blank lines between too.
    after = lines[header.end : header.end + 1]
    set_apart = is_blank(lines[header.start - 1]) and not any(map(is_blank, after))
    rows_fit = _cell_counts_below(header, lines) <= {width, len(header.cells)}
    if len(as_wide) > set_apart or not rows_fit:
        raise _no_header(path, lines, wanted, header)


def _no_header(
    path: Path, lines: list[str], wanted: Sequence[str], doubtful: Header | None
) -> UserError:
    first = next((line.strip() for line in lines if not is_blank(line)), None)
    if first is None:
        return UserError(f"{path} is empty.")
    names = " or ".join(f"`{name}`" for name in wanted[:2])
    message = (
        f"{path} has no header with a {names} column. Its first line is {first[:200]!r}. Rename a "
        "column, or give `batch` its name with --prompt-column."
    )
    if doubtful:
        message += f" If line {doubtful.start + 1} is the header, delete the lines above it."
    return UserError(message)
