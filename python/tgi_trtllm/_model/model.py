"""A model whose files are on this machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Model:
    id: str
    """As the user wrote it: a Hub id, a folder or an s3:// prefix."""
    kind: Literal["checkpoint", "engine"]
    folder: Path
    """Holds `config.json`, and the weights or the engine files."""
    config: dict[str, Any]
    """The content of `config.json`."""
    tokenizer_folder: Path
    generation_config: dict[str, Any]
    """The content of `generation_config.json`; empty if there is none."""
    revision: str | None = None
    """The Hub commit, if the files came from there."""


def setting(model: Model, *names: str) -> Any:
    """The first of `names` that the language model's configuration has."""
    sections = (model.config.get("text_config") or {}, model.config)
    return next((s[name] for s in sections for name in names if s.get(name) is not None), None)
