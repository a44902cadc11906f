"""`capture.json`: the settings that a store's samples were made under."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tgi_trtllm._capture.result import SETTINGS
from tgi_trtllm._capture.spec import Spec
from tgi_trtllm._capture.stores import Store
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.input import JobInput
from tgi_trtllm._jobs.settings import Settings, difference
from tgi_trtllm._model.fingerprint import fingerprint
from tgi_trtllm._model.model import Model
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._scratch import digest

VERSION = 2


def own_settings(spec: Spec) -> dict[str, Any]:
    return {"format": spec.format, "layers": spec.layers, "final_layer": spec.final_layer}


def begin_or_resume(
    store: Store, spec: Spec, settings: Settings, version_1: Callable[[], Settings]
) -> bool:
    """Says whether it resumes. `version_1` gives the settings as that version stored them."""
    resumes = False
    if (content := store.get_record(SETTINGS)) is not None:
        version, stored = _parse(content, spec)
        differs = difference(stored, version_1() if version == 1 else settings)
        if differs and not store.clear_if_sampleless():
            raise UserError(
                f"{spec.output} holds a capture that {differs}. Repeat that one's command to "
                "resume it, or use another --output."
            )
        resumes = not differs
        if resumes and version == VERSION:
            return True
    store.put_record(SETTINGS, json.dumps({"version": VERSION, **settings}, indent=2).encode())
    return resumes


def as_version_1(
    spec: Spec,
    rows: JobInput,
    model: Model,
    description: Mapping[str, Any],
    options: BackendOptions,
) -> Settings:
    tokenizing = ("tokenizer_json", "chat_templates", "special_tokens")
    precision = ("dtype", "quantize", "kv_cache_dtype", "random_weights")
    return {
        "model": fingerprint(model),
        "tokenizer": digest([description[key] for key in tokenizing]),
        "input": _digest_of_lines(rows.source),
        **own_settings(spec),
        **{name: getattr(options, name) for name in precision},
    }


def _parse(content: bytes, spec: Spec) -> tuple[int, Settings]:
    try:
        stored = json.loads(content)
        if stored["version"] in (1, VERSION):
            return stored["version"], stored
    except (KeyError, TypeError, ValueError, RecursionError):
        pass
    raise UserError(
        f"{SETTINGS} in {spec.output} is damaged, or another version's. Use another --output."
    )


def _digest_of_lines(source: Path | list[str]) -> str:
    if isinstance(source, list):
        return hashlib.sha256("".join(f"{line}\n" for line in source).encode()).hexdigest()
    whole = hashlib.sha256()
    with source.open("rb") as file:
        for line in filter(None, map(bytes.strip, file)):
            whole.update(line + b"\n")
    return whole.hexdigest()
