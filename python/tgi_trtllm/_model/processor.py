"""The files that say how a checkpoint's images are processed."""

from pathlib import Path
from typing import Any

from tgi_trtllm._model.files import read_json_if_present

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def image_settings(folder: Path) -> dict[str, Any]:
    """The image processor's own. transformers 5 saves them inside the whole processor's."""
    own, whole = (read_json_if_present(folder / name) for name in PROCESSOR_FILES)
    return nested if isinstance(nested := whole.get("image_processor"), dict) else own
