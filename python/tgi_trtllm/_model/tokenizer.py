"""Finds a tokenizer, and loads it so that it gives the ids of transformers' `AutoTokenizer`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.conversion import VOCABULARY_FILES, convert_tokenizer
from tgi_trtllm._model.files import read_json, read_json_if_present
from tgi_trtllm._model.repository import Repository

TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# These classes use tokenizer.json as it is. Every other one may rebuild parts of it.
_PLAIN_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


@dataclass(frozen=True)
class Tokenizer:
    json: str
    """In the format of `tokenizer.json`, with everything that the other files change in it."""
    special_tokens: dict[str, str]
    """Such as `bos_token`, for chat templates."""
    eos_token_id: int | None


def has_tokenizer(folder: Path) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in VOCABULARY_FILES)


def fetch_tokenizer(name: str, revision: str | None, *, code: bool = False) -> Path:
    repository = Repository.find(name, revision)
    if not repository.files(VOCABULARY_FILES):
        raise UserError(
            f"No tokenizer in {name}: it has neither tokenizer.json nor a file to convert, such as "
            "tokenizer.model or vocab.json. Name one with --tokenizer-name."
        )
    extra = ["config.json", "generation_config.json", *(["*.py"] if code else [])]
    return repository.fetch([*TOKENIZER_FILES, *extra])


def load_tokenizer(
    folder: Path, config: dict[str, Any], name: str, *, trust_remote_code: bool
) -> Tokenizer:
    """`config` is the content of `tokenizer_config.json`, and `name` what the user called it."""
    special_tokens = _special_tokens(folder, config)
    content = _plain_tokenizer(folder, config, special_tokens)
    if content is None:
        content, special_tokens = convert_tokenizer(folder, config, name, trust_remote_code)
    # Left in, these would cut or pad prompts. transformers turns them off for each call.
    content |= {"truncation": None, "padding": None}
    ids = {token["content"]: token["id"] for token in content.get("added_tokens", [])}
    named = {name: text for name, text in special_tokens.items() if isinstance(text, str)}
    return Tokenizer(json.dumps(content), named, ids.get(named.get("eos_token")))


def _plain_tokenizer(
    folder: Path, config: dict[str, Any], special_tokens: dict[str, Any]
) -> dict[str, Any] | None:
    """`tokenizer.json`, if no other file changes it. This spares the import of transformers."""
    path = folder / "tokenizer.json"
    if not path.exists() or config.get("tokenizer_class") not in _PLAIN_CLASSES:
        return None
    if any(config.get(key) for key in ("auto_map", "add_prefix_space", "split_special_tokens")):
        return None
    content = read_json(path)
    try:
        added = {token["content"]: token for token in content.get("added_tokens", [])}
        declared = [
            token | {"id": int(id)}
            for id, token in (config.get("added_tokens_decoder") or {}).items()
        ]
        unchanged = (
            all(added.get(token["content"]) == token for token in declared)
            and all(added[text]["special"] for text in _texts(special_tokens))
            and read_json_if_present(folder / "added_tokens.json").keys() <= added.keys()
        )
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return content if unchanged else None


def _special_tokens(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    if "added_tokens_decoder" not in config:
        config = config | read_json_if_present(folder / "special_tokens_map.json")
    if isinstance(named := config.get("extra_special_tokens"), dict):
        config = config | named

    def text(key: str, token: object) -> str:
        content = token.get("content") if isinstance(token, dict) else token
        if not isinstance(content, str):
            raise UserError(
                f"The tokenizer in {folder} has {key} = {json.dumps(token)}. "
                "It must be a string, an object with `content`, or null."
            )
        return content

    tokens: dict[str, Any] = {}
    for key, value in config.items():
        if key in _TOKEN_LISTS and isinstance(value, list) and value:
            tokens["additional_special_tokens"] = [text(key, token) for token in value]
        elif key.endswith("_token") and not key.startswith("add_") and value:
            tokens[key] = text(key, value)
    return tokens


def _texts(special_tokens: dict[str, Any]) -> list[str]:
    lists = (value if isinstance(value, list) else [value] for value in special_tokens.values())
    return [text for texts in lists for text in texts]
