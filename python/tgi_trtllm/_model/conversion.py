"""Has transformers build a tokenizer, once.

What a tokenizer class does to its files differs by model and by release of transformers, so only
transformers can say. Importing it takes seconds, so the result is cached under its inputs' hash.
"""

import json
import logging
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json, read_json_if_present
from tgi_trtllm._model.memo import memo_path, memoized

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
    inputs = [f"{version('transformers')} {hub_id} {trust_remote_code}".encode()]
    inputs += [f"{file} {len(data)} ".encode() + data for file, data in sorted(files.items())]
    convert = partial(_convert, folder, config, files, hub_id, trust_remote_code)
    content, special_tokens = memoized(memo_path("tokenizers", inputs), convert)
    return content, special_tokens


def _convert(
    folder: Path, config: dict[str, Any], files: dict[str, bytes], hub_id: str, trusted: bool
) -> Converted:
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
            return _build(Path(staged), hub_id, trusted)
        except Exception as error:
            raise _failure(folder, config, trusted, error) from error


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
