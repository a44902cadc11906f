"""RoPE's settings: transformers 5 has `rope_parameters`, and 4 `rope_theta` and `rope_scaling`."""

from typing import Any

_MOVED_KEYS = ("rope_theta", "partial_rotary_factor")


def rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """From either spelling, always with a `rope_type`."""
    newer = config.get("rope_parameters") or {}
    given = config.get("rope_scaling") or newer
    moved = {key: value for key in _MOVED_KEYS if (value := newer.get(key, config.get(key)))}
    rope = {"rope_type": given.get("type", "default")} | moved | given
    if rope.get("partial_rotary_factor") == 1:
        del rope["partial_rotary_factor"]
    return rope


def for_transformers_4(config: dict[str, Any]) -> dict[str, Any] | None:
    """The same `config.json` in the older spelling, or None if that cannot say it.

    transformers 4 ignores `rope_parameters`, and takes its defaults without a word.
    """
    config = dict(config)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = for_transformers_4(config["text_config"])
        if config["text_config"] is None:
            return None
    if not config.get("rope_parameters"):
        return config
    rope = dict(config.pop("rope_parameters"))
    config |= {key: rope.pop(key) for key in _MOVED_KEYS if key in rope}
    by_layer = any(isinstance(part, dict) for part in rope.values())
    # GPT-NeoX has keys of its own.
    if by_layer or "rope_theta" not in config or config.get("model_type") == "gpt_neox":
        return None
    # As in transformers 5, a `rope_scaling` that is there too comes first.
    if not config.get("rope_scaling"):
        config["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return config
