"""The real model that tests share."""

import shutil
from functools import cache
from pathlib import Path

from tgi_trtllm._model import hub

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def model_folder(model_id: str = DEFAULT_MODEL) -> Path:
    """The model's files, downloaded on first use."""
    return hub.download(model_id, None, ["*.json", "*.txt", "model*.safetensors"])


def copy_tokenizer(folder: Path, model_id: str = DEFAULT_MODEL) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(model_folder(model_id) / name, folder / name)
    return folder
