"""Has transformers read a `config.json`, once.

Only transformers knows a family's defaults, and which family a config really is. Importing it takes
seconds, so the result is cached under the config's hash.
"""

import inspect
import json
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._model.memo import memo_path, memoized
from tgi_trtllm._model.rope import for_transformers_4, rope_parameters

_FORMAT = 2
_SIZES = (
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "num_attention_heads",
    "num_hidden_layers",
    "vocab_size",
)
_IRRELEVANT = {"dtype", "torch_dtype", "quantization_config", "pretraining_tp", "initializer_range"}
"""They describe the stored weights or training. Whoever needs one reads it from the file."""
_NULL_IS_ABSENT = {"rope_scaling", "rope_parameters", "rope_theta", "max_window_layers"}
_READ_FOR_EVERY_MODEL = {"is_causal", "per_layer_config"}
"""By transformers' shared code, and so not named in a family's own file."""
_ATTRIBUTE = re.compile(r'\bconfig\.([a-z]\w*)|attr\([\w.]*config, "([a-z]\w*)"')
_WRAPPERS = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "idefics3": ("llama", False),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
    "qwen3_vl": ("qwen3_vl_text", False),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", False),
}
"""Models that put an image encoder before a decoder, and compute text as that decoder alone does.
Each has its decoder's usual type, and whether its head is tied by default."""
_PREFETCH = f"""
import json, sys
sys.path, saved = json.load(sys.stdin)
sys.modules["torch"] = None  # Without it, transformers imports in a third of the time.
from {__name__} import read_config
read_config(saved)
"""
_prefetches: dict[Path, Thread] = {}


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    settings: dict[str, Any]
    """With every default, and with RoPE under `rope_parameters` in any release of transformers."""
    used: list[str]
    """The settings that transformers' model reads. One of RoPE's is `rope_parameters.KEY`."""
    changed: list[str]
    """Those of them that differ from the family's defaults."""


def decoder_config(saved: dict[str, Any]) -> dict[str, Any]:
    """The content of `config.json` without a known wrapper."""
    kind, text = str(saved.get("model_type")), saved.get("text_config")
    if kind not in _WRAPPERS or not isinstance(text, dict):
        return saved
    if kind == "gemma3":  # transformers' wrapper has a head of its own, without the cap.
        text = text | {"final_logit_softcapping": None}
    usual_type, usually_tied = _WRAPPERS[kind]
    tied = saved.get("tie_word_embeddings", usually_tied) or text.get("tie_word_embeddings")
    return {"model_type": usual_type} | text | {"tie_word_embeddings": bool(tied)}


def read_config(saved: dict[str, Any]) -> ModelConfig:
    """Takes the content of `config.json`. No code of the checkpoint's own runs."""
    saved = decoder_config(saved)
    for key in _SIZES:
        if saved.get(key) is not None:
            require_size(key, saved[key])
    if prefetch := _prefetches.pop(path := _cache_path(saved), None):
        prefetch.join()
    return ModelConfig(**memoized(path, lambda: asdict(_read(saved))))


def prefetch_config(saved: dict[str, Any]) -> None:
    """Fills the cache from another process, while this one imports PyTorch. If that fails,
    `read_config` does the work and reports why."""
    path = _cache_path(decoder_config(saved))
    if not (path.exists() or path in _prefetches or "transformers" in sys.modules):
        # -I, because the working folder may be a checkpoint with Python files of its own.
        command = [sys.executable, "-I", "-c", _PREFETCH]
        options = {"input": json.dumps([sys.path, saved]).encode(), "capture_output": True}
        _prefetches[path] = Thread(target=subprocess.run, args=[command], kwargs=options)
        _prefetches[path].start()


def transformers_config(saved: dict[str, Any]) -> Any:
    """transformers' own object, as `AutoConfig` makes it."""
    from transformers import AutoConfig

    config = for_transformers_4(saved) if version("transformers").startswith("4.") else saved
    if config is None:
        raise UserError(
            f"transformers {version('transformers')} cannot read the rope_parameters of this "
            f"{saved.get('model_type')} model. Upgrade to transformers 5."
        )
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def require_size(key: str, value: object) -> int:
    value = _whole(value)
    if not isinstance(value, int) or isinstance(value, bool) or value <= 0:
        raise UserError(
            f'config.json needs "{key}" to be a positive whole number, but it is {value!r}. '
            "Restore the file that came with the weights."
        )
    return value


def incomplete_rope(error: Exception) -> UserError:
    return UserError(
        f"config.json has an incomplete RoPE setting ({error!r}). Restore the file that came with "
        "the weights."
    )


def _cache_path(saved: dict[str, Any]) -> Path:
    inputs = f"{_FORMAT} {version('transformers')} {json.dumps(saved, sort_keys=True)}"
    return memo_path("configs", [inputs.encode()])


def _read(saved: dict[str, Any]) -> ModelConfig:
    try:
        config = transformers_config(_tidy(saved))
        settings, defaults = _settings(config), _settings(type(config)())
    except UserError:
        raise
    except Exception as error:  # Its checks raise errors of many kinds.
        if "rope" in str(error).lower():
            raise incomplete_rope(error) from error
        raise UserError(
            f"transformers cannot read config.json ({' '.join(str(error).split())}). Restore the "
            "file that came with the weights."
        ) from error
    if saved.get("hidden_size"):  # `_tidy` may have changed it.
        settings["hidden_size"] = saved["hidden_size"]
    values, default_values = _flatten(settings), _flatten(defaults)
    used = sorted(values.keys() & (_used_by_model(config) or values.keys()))
    changed = [key for key in used if values[key] != default_values.get(key)]
    return ModelConfig(config.model_type, settings, used, changed)


def _tidy(saved: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 refuses much that 4 took, and that published checkpoints have."""
    from transformers import CONFIG_MAPPING

    if (kind := saved["model_type"]) not in CONFIG_MAPPING:
        raise UserError(
            f"transformers {version('transformers')} does not know the model_type {kind}. Check "
            "config.json, or upgrade transformers."
        )
    defaults, tidy = CONFIG_MAPPING[kind]().to_dict(), {}
    types = inspect.get_annotations(CONFIG_MAPPING[kind])
    for key, value in saved.items():
        default = defaults.get(key)
        is_float = isinstance(default, float) or str(types.get(key)) == "float | None"
        if (
            key in _IRRELEVANT
            or key.endswith("_token_id")
            or (value in (None, {}) and key in _NULL_IS_ABSENT)
        ):
            continue
        if isinstance(default, bool) and value in (None, 0, 1):
            value = bool(value)
        elif is_float and isinstance(value, int):
            value = float(value)
        elif not is_float:
            value = _whole(value)
        tidy[key] = value
    # Pruned models and drafts keep the whole model's list.
    if isinstance(tidy.get("layer_types"), list):
        tidy["layer_types"] = tidy["layer_types"][: tidy.get("num_hidden_layers")]
    # Llama's config wants its heads to divide the hidden size, even where `head_dim` is given.
    heads, head_dim = tidy.get("num_attention_heads"), tidy.get("head_dim")
    if heads and head_dim and tidy.get("hidden_size", 0) % heads:
        tidy["hidden_size"] = heads * head_dim
    return tidy


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _settings(config: Any) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    settings |= {alias: settings.get(key) for alias, key in config.attribute_map.items()}
    settings["rope_parameters"] = rope_parameters(settings)
    for key in ("rope_scaling", "rope_theta", "partial_rotary_factor", "_name_or_path"):
        settings.pop(key, None)
    # Most configs leave this out, and that means True.
    return {"is_causal": True} | settings


def _flatten(settings: dict[str, Any]) -> dict[str, Any]:
    rope = settings["rope_parameters"]
    return settings | {f"rope_parameters.{key}": value for key, value in rope.items()}


def _used_by_model(config: Any) -> set[str]:
    """From the model's source text, which spares importing it. Empty if there is none."""
    path = Path(inspect.getfile(type(config)))
    modeling = path.with_name(path.name.replace("configuration_", "modeling_"))
    if not modeling.exists():
        return set()
    source = modeling.read_text("utf-8")
    rope_source = source + (path.parents[2] / "modeling_rope_utils.py").read_text("utf-8")
    attributes = {"".join(groups) for groups in _ATTRIBUTE.findall(source)}
    # transformers 4 has some of these as attributes of the config.
    rope_names = re.findall(r'(?:"|\bconfig\.)(\w+)', rope_source)
    rope_keys = {f"rope_parameters.{key}" for key in rope_names}
    return attributes | rope_keys | _READ_FOR_EVERY_MODEL
