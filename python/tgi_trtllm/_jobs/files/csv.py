"""CSV, as people and spreadsheets save it."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.csv_header import FENCE, MOST_TITLE_LINES, Header, find_header, is_blank
from tgi_trtllm._jobs.files.jsonl import as_text
from tgi_trtllm._jobs.files.lines import read_lines, undecodable
from tgi_trtllm._jobs.files.row import Cell, Notify, ReadOptions, Row, digest_of, standard_names
from tgi_trtllm._jobs.files.spreadsheet import escape, unescape

_LARGEST_CELL = 2**31 - 1
_ANSWER_COLUMNS = {"generated_text", "num_generated_tokens"}
"""A file with these came from `write`, so its apostrophes and line endings have a known meaning."""


def read(path: Path, options: ReadOptions, notify: Notify) -> Iterator[Row]:
    csv.field_size_limit(_LARGEST_CELL)
    lines = _decoded_lines(path, options.encoding)
    start = list(islice(lines, MOST_TITLE_LINES))
    header = find_header(path, start, options.input_columns)
    for number, line in enumerate(start[: header.start], 1):
        if not is_blank(line):
            notify(f"line {number} is above the header, and is skipped: {line.strip()[:200]!r}")
    text_of = unescape if _ANSWER_COLUMNS.issubset(header.cells) else _with_plain_newlines
    names = _names(path, header, [text_of(cell) for cell in header.cells], options)
    fenced = any(line.startswith(FENCE) for line in start[: header.start])
    for place, cells in _records(path, chain(start[header.end :], lines), header):
        if not any(map(str.strip, cells)) or (fenced and cells == [FENCE]):
            continue
        if cells == header.cells and len(cells) > 1:
            notify(f"{place} repeats the header, and is skipped")
            continue
        if any(map(str.strip, cells[len(names) :])):
            raise UserError(
                f"{path}, {place}: this row has {len(cells)} cells, and the header has "
                f"{len(names)}. Put quotes around a cell that holds {header.delimiter!r}."
            )
        cells += [""] * (len(names) - len(cells))
        named = zip(names, header.cells, cells, strict=False)
        values = {name: text_of(cell) for name, title, cell in named if cell or title.strip()}
        yield Row(place, values, digest_of(as_text(values)))


def write(path: Path, delimiter: str, names: Sequence[str], rows: Iterable[dict[str, Any]]) -> None:
    # Without the byte-order mark, Excel reads UTF-8 as its local code page.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        # Unquoted, text after a semicolon would be a cell of its own in half of Europe.
        writer = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(escape(Cell(name)) for name in names)
        writer.writerows([_cell(row.get(name)) for name in names] for row in rows)


def _decoded_lines(path: Path, encoding: str | None) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if problem := undecodable(line, encoding):
            raise UserError(f"{path}, line {number}: this is {problem}")
        yield line


def _records(path: Path, lines: Iterable[str], header: Header) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(
        lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True
    )
    while True:
        place = f"line {header.end + reader.line_num + 1}"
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
        yield place, cells


def _with_plain_newlines(cell: str) -> str:
    return Cell(cell.replace("\r\n", "\n").replace("\r", "\n"))


def _names(path: Path, header: Header, titles: list[str], options: ReadOptions) -> list[str]:
    filled = [title.strip() or f"column_{index}" for index, title in enumerate(titles, 1)]
    names = standard_names(filled, options.columns)
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        line = header.start + 1
        raise UserError(f"{path}, line {line}: {count} columns are named `{name}`. Rename one.")
    return names


def _cell(value: object) -> str:
    if isinstance(value, str):
        return escape(value)
    return "" if value is None else as_text(value)
