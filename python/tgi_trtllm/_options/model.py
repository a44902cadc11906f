"""Where a model's files come from."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ModelOptions:
    model_id: str
    """A Hub id, a folder or an s3:// prefix."""
    revision: str | None = None
    tokenizer_name: str | None = None
    """A Hub id or a folder, when the tokenizer is not the model's own."""
    tokenizer_config_path: Path | None = None
    """Replaces the tokenizer's `tokenizer_config.json`."""
    chat_template: str | None = None
    """A file, the name of one of the model's templates, or the template itself."""
    draft_model_id: str | None = None
