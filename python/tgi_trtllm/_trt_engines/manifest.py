"""What `build-engine` records beside an engine, since TensorRT-LLM records too little."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_type_hints
from uuid import uuid4

from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import GpuInfo
from tgi_trtllm._model.files import read_json
from tgi_trtllm._scratch import digest
from tgi_trtllm._trt_engines.recipe import Recipe
from tgi_trtllm._trt_engines.windows import Windows

MANIFEST_FILE = "tgi_trtllm_manifest.json"
FORMAT_VERSION = 1
"""Raised only when a reader of the older version would misread the file. New keys are ignored."""


@dataclass(frozen=True)
class Manifest:
    libraries: dict[str, str]
    gpu: GpuInfo
    options: Recipe
    """With every default filled in, and `revision` the commit that was built."""
    checkpoint_id: str
    """Identifies the checkpoint: see `_model.fingerprint`."""
    vocabulary_sha256: str
    attention_windows: Windows | None = None
    """None in a manifest from before they were recorded."""

    @property
    def identity(self) -> str:
        """Equal for engines that can stand in for each other. An upgrade of ours keeps it."""
        libraries = {name: v for name, v in self.libraries.items() if name != "tgi-trtllm"}
        content = asdict(self) | {"libraries": libraries}
        del content["attention_windows"]
        for name in ("max_lora_rank", "enable_prefill_logprobs"):
            if not content["options"][name]:  # As before there was such an option.
                del content["options"][name]
        return digest(content)

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        staged = folder / f".{MANIFEST_FILE}.{uuid4().hex}"
        staged.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        staged.replace(folder / MANIFEST_FILE)

    @staticmethod
    def read(folder: Path) -> "Manifest | None":
        """None for an engine that another tool built."""
        path = folder / MANIFEST_FILE
        if not path.exists():
            return None
        content = read_json(path)
        if content.get("format_version") != FORMAT_VERSION:
            raise UserError(
                f"{path} has format version {content.get('format_version')}, and this tgi-trtllm "
                f"reads version {FORMAT_VERSION}. Serve the engine with the release that built "
                "it, or build it again with this one."
            )
        try:
            return Manifest(
                libraries=dict(content["libraries"]),
                gpu=GpuInfo(**_known(content["gpu"], GpuInfo)),
                options=Recipe(**_known(content["options"], Recipe)),
                checkpoint_id=content["checkpoint_id"],
                vocabulary_sha256=content["vocabulary_sha256"],
                attention_windows=_windows(content.get("attention_windows")),
            )
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path} is damaged ({type(error).__name__}: {error}). Copy the engine's folder "
                "again, or delete this file to serve the engine without the checks that need it."
            ) from None


def _windows(saved: Any) -> Windows | None:
    if saved is None:
        return None
    if not all(size is None or (type(size) is int and size > 0) for size in saved):
        raise ValueError(f"attention_windows is {json.dumps(saved)}")
    return tuple(saved)


def _known(content: dict[str, Any], kind: Any) -> dict[str, Any]:
    types = {name: hint for name, hint in get_type_hints(kind).items() if name in content}
    for name, hint in types.items():
        if not isinstance(content[name], hint):
            raise TypeError(f"{name} is {json.dumps(content[name])}")
    return {name: content[name] for name in types}
