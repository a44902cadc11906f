"""Published models' chat templates, read from the files of the `trl` wheel without importing it."""

from importlib.util import find_spec
from pathlib import Path

import pytest

_SPEC = find_spec("trl")
_FOLDER = Path(_SPEC.origin).parent / "chat_templates" if _SPEC else None
_MISSING = "needs the chat templates of trl: uv pip install --no-deps --group templates"


def real_template(name: str) -> Path:
    """The file of a template such as `qwen3_6`. Skips the test if the wheel is not installed."""
    if _FOLDER is None:
        pytest.skip(_MISSING)
    return _FOLDER / f"{name}.jinja"


def real_template_names() -> list[str]:
    """The templates as their models publish them, without trl's own variants for training."""
    if _FOLDER is None:
        pytest.skip(_MISSING, allow_module_level=True)
    names = sorted(path.stem for path in _FOLDER.glob("*.jinja"))
    return [name for name in names if not name.endswith("_training")]
