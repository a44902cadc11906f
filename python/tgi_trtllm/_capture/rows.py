"""From the input's lines to token ids and loss masks."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tgi_trtllm._capture.messages import BadRow
from tgi_trtllm._capture.result import Skipped
from tgi_trtllm._capture.turns import render_with_turns
from tgi_trtllm._errors import UserError

RowSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_KINDS = ("prompt", "messages", "input_ids", "prompt_token_ids")


class TokenizedRow(NamedTuple):
    number: int
    """Its place in the input, from 0."""
    ids: NDArray[np.int64]
    loss_mask: NDArray[np.int64]


class Lines:
    """The rows as JSON, which can be read more than once. Blank lines are not rows."""

    def __init__(self, source: RowSource) -> None:
        self._source: Path | list[bytes]
        if isinstance(source, str | os.PathLike):
            self._source = path = Path(source).expanduser()
            if not path.is_file():
                raise UserError(f"--input {path} is not a file. Give one with a JSON row a line.")
            return
        try:
            self._source = [json.dumps(row, default=_plain).encode() for row in source]
        except (TypeError, ValueError) as error:
            raise UserError(f"Every row must be a dict of JSON values: {error}") from error

    def __iter__(self) -> Iterator[bytes]:
        if isinstance(self._source, list):
            yield from self._source
            return
        try:
            with self._source.open("rb") as file:
                yield from filter(None, map(bytes.strip, file))
        except OSError as error:
            raise UserError(f"Cannot read {self._source}: {error.strerror}.") from error

    def measure(self) -> tuple[int, str]:
        """How many rows there are, and their digest."""
        count, digest = 0, hashlib.sha256()
        for line in self:
            count += 1
            digest.update(line + b"\n")
        return count, digest.hexdigest()


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"one holds a {type(value).__name__}")


class RowTokenizer:
    def __init__(self, description: Mapping[str, Any]) -> None:
        """`description` is what the router would be told, so the ids are the server's."""
        self._description = description
        self._tokenizer = Tokenizer.from_str(description["tokenizer_json"])
        ends = map(self._tokenizer.id_to_token, description["eos_token_ids"])
        self._turn_ends = [text for text in ends if text]

    def encode(self, number: int, line: bytes) -> TokenizedRow | Skipped:
        try:
            ids, mask = self._encode(_parse(line))
        except BadRow as error:
            return Skipped(number, str(error))
        if not ids:
            return Skipped(number, "it has no tokens")
        return TokenizedRow(number, np.array(ids, dtype=np.int64), np.array(mask, dtype=np.int64))

    def _encode(self, row: dict[str, Any]) -> tuple[list[int], list[int]]:
        kinds = [kind for kind in _KINDS if row.get(kind) is not None]
        if len(kinds) != 1:
            raise BadRow("it needs exactly one of prompt, messages and input_ids")
        value, mask = row[kinds[0]], None
        if kinds == ["messages"]:
            ids, mask = self._chat(row)
        elif kinds == ["prompt"]:
            if not isinstance(value, str):
                raise BadRow("prompt must be a string")
            ids = self._tokenize(value, special_tokens=True).ids
        elif isinstance(value, list) and all(type(id) is int and 0 <= id < 2**31 for id in value):
            ids = value
        else:
            raise BadRow(f"{kinds[0]} must be a list of token ids")
        if (given := row.get("loss_mask")) is None:
            return ids, mask or [1] * len(ids)
        if (
            not isinstance(given, list)
            or len(given) != len(ids)
            or any(b not in (0, 1) for b in given)
        ):
            raise BadRow(f"loss_mask must have a 0 or 1 for each of its {len(ids)} tokens")
        return ids, given

    def _chat(self, row: dict[str, Any]) -> tuple[list[int], list[int]]:
        text, turns = render_with_turns(row, self._description, self._turn_ends)
        encoding = self._tokenize(text, special_tokens=False)
        starts, ends = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T
        mask = np.zeros(len(starts), dtype=np.int64)
        for start, end in turns:
            mask[(starts < end) & (ends > start)] = 1
        return encoding.ids, mask.tolist()

    def _tokenize(self, text: str, *, special_tokens: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow("its text has a lone surrogate, which is not Unicode") from None
        return self._tokenizer.encode(text, add_special_tokens=special_tokens)


def _parse(line: bytes) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadRow(f"it is not JSON ({error})") from None
    if not isinstance(row, dict):
        raise BadRow("it is not a JSON object")
    return row
