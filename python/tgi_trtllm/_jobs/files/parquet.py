"""Parquet, through pyarrow."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.jsonl import as_text
from tgi_trtllm._jobs.files.row import ReadOptions, Row, digest_of, standard_names

_ROWS_AT_ONCE = 4096
_BUFFER_BYTES = 1 << 20

Kinds = Mapping[str, set[type]]
"""Each column, and the Python types of its values."""


def read(path: Path, options: ReadOptions) -> Iterator[Row]:
    number = 0
    try:
        for batch in _batches(path, options.columns):
            for values in batch.to_pylist():
                number += 1
                yield Row(f"row {number}", values, digest_of(as_text(values)), batch=batch)
    except (pa.ArrowException, OSError, OverflowError, ValueError) as error:
        raise UserError(f"{path} cannot be read as Parquet after {number} rows: {error}") from None


def write(path: Path, kinds: Kinds, rows: Iterable[dict[str, Any]]) -> None:
    schema, rows = _schema(kinds), iter(rows)
    with pq.ParquetWriter(path, schema) as writer:
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            writer.write_table(pa.table(_arrays(schema, some), schema=schema))


def extend(path: Path, kinds: Kinds, rows: Iterable[tuple[Row, dict[str, Any]]]) -> None:
    """Writes rows that `read` gave, with their own types, and more columns after theirs."""
    added = _schema(kinds)
    with ExitStack() as stack:
        writer = None
        for _, group in groupby(rows, key=lambda pair: id(pair[0].batch)):
            pairs = list(group)
            batch = pairs[0][0].batch
            schema = pa.schema([*batch.schema, *added], batch.schema.metadata)
            writer = writer or stack.enter_context(pq.ParquetWriter(path, schema))
            arrays = _arrays(added, [values for _, values in pairs])
            writer.write_table(pa.table([*batch.columns, *arrays], schema=schema))


def _batches(path: Path, known: Sequence[str]) -> Iterator[Any]:
    # Without a buffer size, a whole row group is read at once, and that may be the whole file.
    with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        stored = file.schema_arrow
        names = standard_names(stored.names, known)
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(f"{path}: several columns are named `{twice[0]}`. Rename one.")
        fields = [field.with_name(name) for field, name in zip(stored, names, strict=True)]
        # pandas keeps its index and its nullable types in the metadata.
        schema = pa.schema(fields, stored.metadata)
        for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
            yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)


def _schema(kinds: Kinds) -> Any:
    """A column that is not all numbers or all truth values is text, nested values as JSON."""

    def type_of(found: set[type]) -> Any:
        if found == {bool}:
            return pa.bool_()
        if found == {int}:
            return pa.int64()
        return pa.float64() if found and found <= {int, float} else pa.string()

    return pa.schema([(name, type_of(found)) for name, found in kinds.items()])


def _arrays(schema: Any, rows: list[dict[str, Any]]) -> list[Any]:
    arrays = []
    for field in schema:
        convert = {pa.string(): _text, pa.float64(): float}.get(field.type, lambda value: value)
        values = (row.get(field.name) for row in rows)
        arrays.append(pa.array([v if v is None else convert(v) for v in values], field.type))
    return arrays


def _text(value: object) -> str:
    return as_text(value).encode(errors="backslashreplace").decode()
