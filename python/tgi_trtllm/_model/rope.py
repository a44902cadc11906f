"""transformers 4 ignores the `rope_parameters` that 5 writes, and takes its defaults instead."""

from typing import Any

_MOVED_KEYS = ("rope_theta", "partial_rotary_factor")


def for_transformers_4(config: dict[str, Any]) -> dict[str, Any] | None:
    """The same `config.json` in the older spelling, or None if that cannot say it."""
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
