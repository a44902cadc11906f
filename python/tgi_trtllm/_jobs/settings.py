"""Everything about a model that shapes a result. Results made under other settings never mix.

Sizes, devices, replicas and drafts are left out, so that a job can move or recover from running out
of memory. The names are for messages, and are stored with each job: changing one is a new format.
"""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tgi_trtllm._backends.select import possible_backends
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.adapters import CONFIG_FILE, WEIGHTS_FILE, resolve_adapters
from tgi_trtllm._model.description import describe
from tgi_trtllm._model.model import Model
from tgi_trtllm._model.processor import PROCESSOR_FILES
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._runtime import find_model
from tgi_trtllm._scratch import digest

Settings = Mapping[str, Any]

_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.engine", "*.index.json", "*quant*config.json")
_LONGEST_VALUE_SHOWN = 60
_PROCESSOR = "the image processor's files"


class ModelSettings:
    """Goes to every replica, which checks that it loaded this very model."""

    def __init__(self, options: RuntimeOptions) -> None:
        self._file_digests: dict[tuple[object, ...], str] = {}
        self.values = self._read(options)

    def require_unchanged(self, options: RuntimeOptions) -> None:
        if changed := [
            name for name, now in self._read(options).items() if self.values[name] != now
        ]:
            raise UserError(
                f"The model that was loaded differs in {', '.join(changed)} from the one that the "
                "job began with. Give every node the same files, leave them alone until the job "
                "ends, and pin a model from the Hub with --revision."
            )

    def _read(self, options: RuntimeOptions) -> dict[str, Any]:
        backend = options.backend_options
        model, description = describe_model(options)
        tokenizer = ("tokenizer_json", "special_tokens", "eos_token_ids")
        paths = (model.folder / name for name in PROCESSOR_FILES)
        processor = {path.name: self._digest(path) for path in paths if path.exists()}
        return {
            "the weights": self._weights(model, options),
            "config.json": digest(model.config),
            "generation_config.json": description["sampling_defaults"],
            "the tokenizer": digest([description[key] for key in tokenizer]),
            "the chat template": digest(description["chat_templates"]),
            _PROCESSOR: digest(processor) if processor else None,
            "--dtype": backend.dtype,
            "--quantize": backend.quantize,
            "--kv-cache-dtype": backend.kv_cache_dtype,
            "--llmapi-options": backend.llmapi_options and self._digest(backend.llmapi_options),
            "--mm-processor-kwargs": backend.mm_processor_kwargs,
            "the adapters": self._adapters(backend.lora_adapters),
        }

    def _adapters(self, listed: str | None) -> str | None:
        files = {
            each.name: [
                self._digest(Path(each.folder, name)) for name in (CONFIG_FILE, WEIGHTS_FILE)
            ]
            for each in resolve_adapters(listed)
        }
        return digest(files) if files else None

    def _weights(self, model: Model, options: RuntimeOptions) -> str:
        """A folder is known by its content, so it may be moved or downloaded again."""
        if not runs_model(options):
            return options.backend
        if options.backend_options.random_weights:
            return "random"
        if model.revision:
            return f"commit {model.revision}"
        patterns = [*_WEIGHT_FILES, *["*.py"] * options.backend_options.trust_remote_code]
        paths = sorted({path for pattern in patterns for path in model.folder.glob(pattern)})
        with ThreadPoolExecutor() as pool:
            digests = pool.map(self._digest, paths)
            return digest({path.name: each for path, each in zip(paths, digests, strict=True)})

    def _digest(self, path: Path) -> str:
        """Reads a file again only if it was written to. Unlike mtime, ctime cannot be set back."""
        try:
            status = path.stat()
            key = (path, status.st_ino, status.st_size, status.st_ctime_ns)
            if key not in self._file_digests:
                self._file_digests[key] = file_digest(path)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        return self._file_digests[key]


def runs_model(options: RuntimeOptions) -> bool:
    return all(backend.runs_model for backend in possible_backends(options.backend))


def describe_model(options: RuntimeOptions) -> tuple[Model, dict[str, Any]]:
    """Fetches no checkpoint's weights, which only the engines need."""
    model = find_model(options, weights=False)
    trust = options.backend_options.trust_remote_code
    return model, describe(model, options.model, trust_remote_code=trust)


def file_digest(path: Path) -> str:
    whole = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            whole.update(block)
    return whole.hexdigest()


def difference(stored: Settings, now: Settings) -> str | None:
    """Such as `differs in the tokenizer, --dtype (it had --dtype "float16")`."""
    as_stored = json.loads(json.dumps(now, default=str))
    if _PROCESSOR not in stored:  # The job was begun by a release that read no images.
        as_stored.pop(_PROCESSOR, None)
    changed = [name for name, value in as_stored.items() if stored.get(name) != value]
    if not changed:
        return None
    values = {name: json.dumps(stored[name]) for name in changed if stored.get(name) is not None}
    had = [f"{name} {text}" for name, text in values.items() if len(text) <= _LONGEST_VALUE_SHOWN]
    return f"differs in {', '.join(changed)}" + (f" (it had {'; '.join(had)})" if had else "")
