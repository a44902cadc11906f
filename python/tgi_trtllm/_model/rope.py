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
    if not config.get("rope_parameters") or "rope_theta" in config:
        return config
    rope = dict(config.pop("rope_parameters"))
    # Without a base, they are given for each kind of layer. GPT-NeoX has keys of its own.
    if "rope_theta" not in rope or config.get("model_type") == "gpt_neox":
        return None
    config |= {key: rope.pop(key) for key in _MOVED_KEYS if key in rope}
    config["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return config
