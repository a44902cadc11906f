"""Finds a model's chat templates, in the order that transformers looks for them."""

import os
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json, read_json_if_present, read_text


def chat_templates(
    folder: Path, config: dict[str, Any], chosen: str | None, config_path: Path | None = None
) -> dict[str, str]:
    """The templates by name. `chosen` is --chat-template; `config_path` --tokenizer-config-path."""
    if chosen is not None and ("{{" in chosen or "{%" in chosen):
        return {"default": chosen}
    # Unlike pathlib's, this test does not raise on a name that is too long for a file.
    if chosen is not None and os.path.isfile(path := Path(chosen).expanduser()):  # noqa: PTH113
        return _from_file(path)
    templates = (config_path and _from_config(config, config_path)) or _saved_templates(
        folder, config
    )
    if chosen is None:
        return templates
    if chosen in templates:
        return {"default": templates[chosen]}
    raise UserError(
        f"--chat-template {chosen!r} is not a file, a Jinja template or the name of one of the "
        f"model's templates ({', '.join(templates) or 'it has none'})."
    )


def _saved_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    return (
        {name: read_text(path) for name, path in sorted(files.items())}
        or _from_config(config, folder / "tokenizer_config.json")
        or _from_config(read_json_if_present(path := folder / "chat_template.json"), path)
    )


def _from_file(path: Path) -> dict[str, str]:
    if path.suffix.lower() != ".json":
        return {"default": read_text(path)}
    if templates := _from_config(read_json(path), path):
        return templates
    raise UserError(f"{path} has no `chat_template`.")


def _from_config(config: dict[str, Any], path: Path) -> dict[str, str]:
    value = config.get("chat_template") or {}
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {entry.get("name"): entry.get("template") for entry in value}
    if isinstance(value, dict) and all(isinstance(s, str) for s in (*value, *value.values())):
        return value
    raise UserError(
        f"`chat_template` in {path} must be a string, or a list of objects with `name` and "
        "`template`."
    )
