"""What the router is told of a model. `router/src/config.rs` defines each key."""

import json
from typing import Any

from tgi_trtllm import _native
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json, read_json_if_present
from tgi_trtllm._model.model import Model
from tgi_trtllm._model.templates import chat_templates
from tgi_trtllm._model.tokenizer import load_tokenizer
from tgi_trtllm._options import ModelOptions


def describe(model: Model, options: ModelOptions, *, trust_remote_code: bool) -> dict[str, Any]:
    folder = model.tokenizer_folder
    if options.tokenizer_config_path is None:
        config = read_json_if_present(folder / "tokenizer_config.json")
    else:
        config = read_json(options.tokenizer_config_path)
    templates = chat_templates(folder, config, options.chat_template, options.tokenizer_config_path)
    name = options.tokenizer_name or model.id
    tokenizer = load_tokenizer(folder, config, name, trust_remote_code=trust_remote_code)
    return {
        "model_id": model.id,
        "model_sha": model.revision,
        "tokenizer_json": tokenizer.json,
        "chat_templates": templates,
        "special_tokens": tokenizer.special_tokens,
        "eos_token_ids": _eos_token_ids(model, tokenizer.eos_token_id),
        "sampling_defaults": _sampling_defaults(model),
    }


def _eos_token_ids(model: Model, tokenizer_eos: int | None) -> list[int]:
    """The model's, and the tokenizer's too: chat tuning often changes only that one."""
    configs = (model.generation_config, model.config, model.config.get("text_config") or {})
    declared = (config.get("eos_token_id") for config in configs)
    value: Any = next((value for value in declared if value is not None), [])
    ids = value if isinstance(value, list) else [value]
    if not all(type(id) is int for id in ids):
        raise UserError(
            f"The configuration of {model.id} has eos_token_id = {json.dumps(value)}. "
            "It must be an integer or a list of integers."
        )
    # Some checkpoints write -1 for "none".
    return list(dict.fromkeys(id for id in [*ids, tokenizer_eos] if id is not None and id >= 0))


def _sampling_defaults(model: Model) -> dict[str, float]:
    defaults = {}
    for key in _native.sampling_default_names():
        value = model.generation_config.get(key)
        if value is None:
            continue
        # The router warns of a number that is out of range, but cannot be given these.
        if type(value) not in (int, float) or (key == "top_k" and not abs(value) < 2**63):
            raise UserError(
                f"generation_config.json of {model.id} has {key} = {json.dumps(value)}. "
                f"It must be a {'whole ' if key == 'top_k' else ''}number."
            )
        defaults[key] = int(value) if key == "top_k" else value
    return defaults
