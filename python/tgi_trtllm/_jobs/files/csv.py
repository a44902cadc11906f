"""CSV, as people and spreadsheets save it."""

import csv
import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.jsonl import as_text
from tgi_trtllm._jobs.files.row import INPUT_COLUMNS, Cell, Row, standard_names

_DELIMITERS = ",;\t|"
# A file of one column has none, so a comma in it is part of the text.
_NO_DELIMITER = "\x1f"
# Around a table that was copied from a chat.
_FENCE = "```"
_MOST_TITLE_LINES = 50
_ROWS_COMPARED = 3
_LARGEST_CELL = 2**31 - 1

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,10})(\.\d{0,3}[1-9])?")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet turns into another number, a date, a time or a truth value.
_LOOKALIKE = re.compile(
    rf"(?=\D*\d)([\d\s.,:/%$€£()-]+(e[+-]?\d+|[ap]m)?|[\d\s./-]*{_MONTH}[\d\s,./-]*)|true|false",
    re.IGNORECASE,
)
_LONGEST_LOOKALIKE = 64


class _Header(NamedTuple):
    lines_above: int
    delimiter: str
    padded: bool
    """A space follows each delimiter."""
    cells: list[str]
    lines_through: int
    """A title that wraps in its cell makes a header of several lines."""

    @property
    def width(self) -> int:
        return max(index for index, cell in enumerate(self.cells, 1) if cell.strip())


def read(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    csv.field_size_limit(_LARGEST_CELL)
    start = list(islice(lines, _MOST_TITLE_LINES))
    header = _find_header(path, start)
    names = _names(path, header)
    skipped = header.lines_through
    fenced = any(line.startswith(_FENCE) for line in start[:skipped])
    reader = csv.reader(
        chain(start[skipped:], lines),
        delimiter=header.delimiter,
        skipinitialspace=header.padded,
        strict=True,
    )
    while True:
        place = f"line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = "text follows a closing quote" if "expected after" in str(error) else error
            raise UserError(
                f"{path}, {place}: this row cannot be read ({cause}). A cell that starts with a "
                'quote must end with one, and a quote inside it is written twice: "a ""b"" c".'
            ) from None
        if cells is None:
            return
        # Joined files repeat their header.
        if not any(map(str.strip, cells)) or (cells == header.cells and len(cells) > 1):
            continue
        if fenced and cells == [_FENCE]:
            continue
        if any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{path}, {place}: this row has {len(cells)} cells, and the header has "
                f"{len(names)}. Put quotes around a cell that holds {header.delimiter!r}."
            )
        cells += [""] * (len(names) - len(cells))
        named = zip(names, header.cells, cells, strict=False)
        yield Row(place, {name: Cell(cell) for name, title, cell in named if cell or title.strip()})


def write(path: Path, delimiter: str, names: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    # Without the byte-order mark, Excel reads UTF-8 as its local code page.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        # Unquoted, text after a semicolon would be a cell of its own in half of Europe.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(_cell(Cell(name)) for name in names)
        writer.writerows([_cell(row.get(name)) for name in names] for row in rows)


def _find_header(path: Path, lines: list[str]) -> _Header:
    """The first line that names an input column, unless the rows show that to be a title."""
    found = [
        header
        for index in range(len(lines))
        for delimiter in _DELIMITERS
        if (header := _header_at(lines, index, delimiter))
    ]
    if not found:
        start = next((line.strip() for line in lines if line.strip()), None)
        if start is None:
            raise UserError(f"{path} is empty.")
        raise UserError(
            f"{path} has no header with a `prompt` or `messages` column in its first "
            f"{_MOST_TITLE_LINES} lines. It begins with {start[:200]!r}."
        )
    first = found[0]
    for later in found:
        if not _heads_another_table(later, first, lines):
            continue
        between = "".join(lines[first.lines_through : later.lines_above])
        if between.strip(_DELIMITERS + string.whitespace):
            raise UserError(
                f"{path}: line {first.lines_above + 1} and line {later.lines_above + 1} both look "
                "like the header. Delete the lines above the header, or put quotes around the "
                f"text in line {later.lines_above + 1}."
            )
        return later
    return first if len(first.cells) > 1 else first._replace(delimiter=_NO_DELIMITER)


def _header_at(lines: list[str], index: int, delimiter: str) -> _Header | None:
    reader = csv.reader(lines[index:], delimiter=delimiter, skipinitialspace=True)
    try:
        cells = next(reader)
        padded = next(csv.reader(lines[index:], delimiter=delimiter))[1:] != cells[1:]
    except csv.Error:
        return None
    if not any(name in INPUT_COLUMNS for name in standard_names(cells)):
        return None
    return _Header(index, delimiter, padded, cells, index + reader.line_num)


def _heads_another_table(later: _Header, first: _Header, lines: list[str]) -> bool:
    """It is no row under `first`, and the rows under it have as many cells as it has."""
    fitting = first.width if later.delimiter == first.delimiter else 1
    if later.lines_above < first.lines_through or later.width <= fitting:
        return False
    below = lines[later.lines_through :]
    rows = csv.reader(below, delimiter=later.delimiter, skipinitialspace=later.padded)
    filled = (cells for cells in rows if "".join(cells).strip() not in ("", _FENCE))
    try:
        return {len(cells) for cells in islice(filled, _ROWS_COMPARED)} == {len(later.cells)}
    except csv.Error:
        return False


def _names(path: Path, header: _Header) -> list[str]:
    titles = (cell.strip() or f"column_{index}" for index, cell in enumerate(header.cells, 1))
    names = standard_names(list(titles))
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        line = header.lines_above + 1
        raise UserError(f"{path}, line {line}: {count} columns are named `{name}`. Rename one.")
    return names


def _cell(value: object) -> str:
    """An apostrophe keeps text from being run as a formula, or shown as something else."""
    if not isinstance(value, str):
        return "" if value is None else as_text(value)
    bare = value.strip()
    if _PLAIN_NUMBER.fullmatch(bare):
        return value
    if isinstance(value, Cell):
        at_risk = bool(_FORMULA.match(value)) and not re.fullmatch(r"[+-][\d.,]+(e[+-]?\d+)?", bare)
    else:
        is_short = len(bare) <= _LONGEST_LOOKALIKE
        at_risk = bool(_FORMULA.match(value) or (is_short and _LOOKALIKE.fullmatch(bare)))
    return "'" + value if at_risk else value
