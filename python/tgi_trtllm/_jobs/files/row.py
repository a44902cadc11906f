"""A row of a file, and the column names that mean something."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

DIGEST_BYTES = 8


class Row(NamedTuple):
    place: str
    """For messages, such as "line 7"."""
    values: dict[str, Any]
    digest: bytes
    """Of its content. The file's encoding, its line endings and the row's place play no part."""
    problem: str | None = None
    """Why it has no values, if it could not be read though the rows after it can."""
    batch: Any = None
    """The Arrow record batch that it came from, if any."""


@dataclass(frozen=True)
class ReadOptions:
    input_columns: tuple[str, ...]
    """A CSV file's header names one of these."""
    other_columns: tuple[str, ...] = ()
    """These, like the input columns, are found in any letter case."""
    encoding: str | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return self.input_columns + self.other_columns


Notify = Callable[[str], None]
"""Is told of each line that holds text and is not read as a row."""


class Cell(str):
    """Text from a CSV file, which may just as well stand for a number or a date."""


def digest_of(content: str) -> bytes:
    data = content.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=DIGEST_BYTES).digest()


def standard_names(names: Sequence[str], known: Sequence[str]) -> list[str]:
    """`Prompt` and ` PROMPT ` become `prompt`, unless there is a `prompt` already."""
    taken, standard = set(names), []
    for name in names:
        usual = name.strip().lower().replace(" ", "_")
        if usual in known and usual not in taken:
            taken.add(name := usual)
        standard.append(name)
    return standard


def with_standard_names(values: Mapping[str, T], known: Sequence[str]) -> dict[str, T]:
    return dict(zip(standard_names(list(values), known), values.values(), strict=True))
