"""Has transformers build a tokenizer, once.

What a tokenizer class does to its files differs by model and by release of transformers, so only
transformers can say. Importing it takes seconds, so the result is cached under its inputs' hash.
"""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json, read_json_if_present
from tgi_trtllm._scratch import cache_folder

logger = logging.getLogger(__name__)

VOCABULARY_FILES = (
    "tokenizer.json",
    "*.model",
    "*.tiktoken",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)

Converted = tuple[dict[str, Any], dict[str, Any]]
"""The content of a `tokenizer.json`, and the special tokens by name."""


def convert_tokenizer(
    folder: Path, config: dict[str, Any], name: str, trust_remote_code: bool
) -> Converted:
    files = _inputs(folder, config, trust_remote_code)
    # transformers corrects the tokenizer class of some repositories, which it knows by name.
    hub_id = "" if Path(name).expanduser().exists() else name
    key = hashlib.sha256(f"{version('transformers')} {hub_id} {trust_remote_code}".encode())
    for file_name, data in sorted(files.items()):
        key.update(f"{file_name} {len(data)} ".encode() + data)
    cached = cache_folder("tokenizers") / f"{key.hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError):
        content, special_tokens = json.loads(cached.read_bytes())
        return content, special_tokens

    logger.info("Preparing the tokenizer with transformers; later starts reuse the result")
    with tempfile.TemporaryDirectory() as staged:
        for file_name, data in files.items():
            if file_name.endswith(".json"):
                # transformers reads no byte-order mark, and its errors name no file.
                source = folder / file_name
                rewritten = file_name in ("config.json", "tokenizer_config.json")
                data = data if rewritten else json.dumps(read_json(source)).encode()
            Path(staged, file_name).write_bytes(data)
        try:
            converted = _build(Path(staged), hub_id, trust_remote_code)
        except Exception as error:
            raise _failure(folder, config, trust_remote_code, error) from error
    _store(cached, converted)
    return converted


def _inputs(folder: Path, config: dict[str, Any], code: bool) -> dict[str, bytes]:
    """Everything that can change the result, and no more."""
    patterns = [*VOCABULARY_FILES, "special_tokens_map.json", "added_tokens.json"]
    paths = [path for p in [*patterns, *(["*.py"] if code else [])] for path in folder.glob(p)]
    files = {path.name: path.read_bytes() for path in paths}
    settings = {key: value for key, value in config.items() if key != "chat_template"}
    files["tokenizer_config.json"] = json.dumps(settings).encode()
    model = read_json_if_present(folder / "config.json")
    keys = ("model_type", "tokenizer_class")
    files["config.json"] = json.dumps({key: model[key] for key in keys if key in model}).encode()
    return files


def _build(folder: Path, hub_id: str, trust_remote_code: bool) -> Converted:
    from transformers import AutoConfig, AutoTokenizer, PretrainedConfig

    model: Any
    try:
        model = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError):
        model = PretrainedConfig.from_pretrained(folder)
    model.name_or_path = hub_id
    tokenizer: Any = AutoTokenizer.from_pretrained(
        folder, config=model, trust_remote_code=trust_remote_code
    )
    if not tokenizer.is_fast:
        raise ValueError(f"{type(tokenizer).__name__} has no form that `tokenizers` can run")
    return json.loads(tokenizer.backend_tokenizer.to_str()), dict(tokenizer.special_tokens_map)


def _failure(folder: Path, config: dict[str, Any], trusted: bool, error: Exception) -> UserError:
    if "auto_map" in config and not trusted:
        return UserError(
            f"The tokenizer in {folder} runs code of its own. Read it, then pass "
            "--trust-remote-code."
        )
    reason = " ".join(str(error).split()) or type(error).__name__
    return UserError(
        f"Cannot load the tokenizer in {folder}: {reason.rstrip('.')}. "
        "Fix its files, or name a tokenizer that has a tokenizer.json with --tokenizer-name."
    )


def _store(path: Path, converted: Converted) -> None:
    """A cache that cannot be written only costs time."""
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(converted))
        partial.replace(path)
    except OSError as error:
        logger.warning("Cannot cache the tokenizer in %s: %s", path.parent, error.strerror)
