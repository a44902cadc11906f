"""Tells the formats apart."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files import csv, jsonl
from tgi_trtllm._jobs.files.lines import read_lines
from tgi_trtllm._jobs.files.row import Notify, ReadOptions, Row

Format = Literal["jsonl", "csv", "parquet"]

FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
_OTHER_FILES = {
    b"PK\x03\x04": "is a workbook or a ZIP archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save it as CSV",
    b"\x1f\x8b": "is compressed. Unpack it with gunzip",
    b"\x28\xb5\x2f\xfd": "is compressed. Unpack it with unzstd",
}


def read_rows(path: Path, options: ReadOptions, notify: Notify) -> Iterator[Row]:
    """Raises `UserError`, with the line and the cause, where the rest cannot be read."""
    found = format_of(path, options.encoding)
    if found == "parquet":
        from tgi_trtllm._jobs.files import parquet

        return parquet.read(path, options)
    return jsonl.read(path, options) if found == "jsonl" else csv.read(path, options, notify)


def format_of(path: Path, encoding: str | None = None) -> Format:
    if path.exists() and not path.is_file():
        raise UserError(f"{path} must be a file, not a folder or a pipe: it is read several times.")
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if start == b"PAR1":
        return "parquet"
    for magic, problem in _OTHER_FILES.items():
        if start.startswith(magic):
            raise UserError(f"{path} {problem}.")
    if named := FORMATS.get(path.suffix.lower()):
        return named
    with closing(read_lines(path, encoding)) as lines:
        first = next((line for line in map(str.strip, lines) if line), "")
    return "jsonl" if first.startswith("{") else "csv"
