"""Reads the whole input once, so that a broken file shows before a model is loaded."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files.reading import read_rows
from tgi_trtllm._jobs.files.row import INPUT_COLUMNS, OPENAI_COLUMNS, with_standard_names

_INT64 = range(-(2**63), 2**63)


@dataclass
class InputSummary:
    digest: str
    rows: int = 0
    kinds: dict[str, set[type]] = field(default_factory=dict)
    """Each column in order of appearance, and the types of its values."""

    @property
    def is_openai(self) -> bool:
        has_input = any(name in self.kinds for name in INPUT_COLUMNS)
        bodies = with_standard_names(self.kinds, OPENAI_COLUMNS).get("body", ())
        return not has_input and dict in bodies


def survey(path: Path, encoding: str | None) -> InputSummary:
    rows = read_rows(path, encoding)
    found = InputSummary(digest_of(path))
    for row in rows:
        found.rows += 1
        for name, value in row.values.items():
            kinds = found.kinds.setdefault(name, set())
            if value is not None:
                kinds.add(str if type(value) is int and value not in _INT64 else type(value))
    if not found.rows:
        raise UserError(f"{path} has no rows.")
    if not found.is_openai and not any(name in found.kinds for name in INPUT_COLUMNS):
        raise UserError(
            f"{path} has no `prompt` or `messages` column, nor the `body` of OpenAI's batch "
            f"format. Its columns: {', '.join(list(found.kinds)[:20])}."
        )
    return found


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
