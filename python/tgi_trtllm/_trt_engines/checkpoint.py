"""A Hugging Face checkpoint, as TensorRT-LLM needs to see it."""

import codecs
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.context import context_length, scaled_length, stated_length
from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.model import Model, setting
from tgi_trtllm._model.rope import for_transformers_4, rope_parameters
from tgi_trtllm._trt_engines.release import installed_version

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def default_length(model: Model) -> int | None:
    """What an engine is built for unless asked. It is part of the key that cached engines are
    found by, so it must not change: a YaRN factor alone does not raise it."""
    return stated_length(model.config) if _yarn(model.config) else scaled_length(model.config)


def _yarn(config: dict[str, Any]) -> bool:
    return bool(rope_parameters(config.get("text_config") or config)["rope_type"] == "yarn")


def _with_yarn_length(config: dict[str, Any]) -> dict[str, Any]:
    """TensorRT-LLM takes `max_position_embeddings` for the length that YaRN has extended."""
    if config.get("text_config"):
        return config | {"text_config": _with_yarn_length(config["text_config"])}
    if not _yarn(config) or (length := context_length(config)) == (stated := stated_length(config)):
        return config
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = {"original_max_position_embeddings": stated} | config[key]
    return config | {"max_position_embeddings": length, key: rope}


def readable_checkpoint(
    model: Model, dtype: str | None = None, *, trust_remote_code: bool = False
) -> AbstractContextManager[Path]:
    """The checkpoint's folder, or links to its files beside a `config.json` that was mended.

    TensorRT-LLM reads no byte-order mark. And where transformers 5 wrote `rope_parameters`,
    transformers 4 takes the default RoPE base without a word, which spoils every answer. Its
    PyTorch runtime takes `dtype` from this file alone, whatever its argument says.
    """
    older = (installed_version("transformers") or "").startswith("4.")
    config = for_transformers_4(model.config) if older else model.config
    if config is None:
        raise UserError(
            "This config.json gives RoPE parameters as only transformers 5 reads them, and "
            "TensorRT-LLM runs on transformers 4 here. Use the config.json of the model that this "
            "one was trained from, or --backend embedded."
        )
    config = _with_yarn_length(config)
    if dtype and dtype != setting(model, "dtype", "torch_dtype"):
        typed = {"dtype": dtype, "torch_dtype": dtype}
        config = config | typed
        if config.get("text_config"):
            config["text_config"] = config["text_config"] | typed
    marked = (model.folder / "config.json").read_bytes().startswith(_BYTE_ORDER_MARKS)
    changed = {"config.json": config} if config != model.config or marked else {}
    return linked_folder(model.folder, changed, trust_remote_code=trust_remote_code)


@contextmanager
def linked_folder(
    source: Path, changed: dict[str, Any], *, trust_remote_code: bool
) -> Iterator[Path]:
    """`source` with these JSON files in the place of its own, and without code unless trusted.

    TensorRT-LLM runs whatever an `auto_map` names, even if it is told not to.
    """
    files = list(source.absolute().iterdir())
    if not trust_remote_code:
        changed = dict(changed)
        for path in source.glob("*config*.json"):
            with suppress(UserError):  # What is not a JSON object names no code.
                content = changed.get(path.name) or read_json(path)
                if (plain := _without_code(content)) != content:
                    changed[path.name] = plain
    kept = [path for path in files if trust_remote_code or path.suffix != ".py"]
    if not changed and kept == files:
        yield source
        return
    with TemporaryDirectory(prefix="tgi-trtllm-") as folder:
        for path in kept:
            if path.name not in changed:
                Path(folder, path.name).symlink_to(path)
        for name, content in changed.items():
            Path(folder, name).write_text(json.dumps(content))
        yield Path(folder)


def _without_code(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: _without_code(value) for key, value in config.items() if key != "auto_map"}
