"""The models whose images can be processed, and how their prompts speak of one."""

from typing import Literal, NamedTuple

from tgi_trtllm._model.model import Model


class Family(NamedTuple):
    processor: str
    """transformers' class."""
    placeholder: str
    """What the processor replaces with an image's tokens."""
    marker: str
    """What a chat template prints for an image."""
    channels: Literal["planes", "first in a patch", "last in a patch"] = "planes"
    """Where the colours lie in `pixel_values`."""


_QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
_QWEN = Family("Qwen3VLProcessor", "<|image_pad|>", _QWEN_MARKER, "first in a patch")
FAMILIES = {
    "gemma3": Family("Gemma3Processor", "<start_of_image>", "<start_of_image>"),
    "gemma4": Family("Gemma4Processor", "<|image|>", "<|image|>", "last in a patch"),
    "idefics3": Family("Idefics3Processor", "<image>", "<image>"),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"), _QWEN),
}
"""By the whole model's `model_type`."""


def family_of(model: Model) -> Family | None:
    has_tower = model.config.get("vision_config") is not None
    return FAMILIES.get(str(model.config.get("model_type"))) if has_tower else None


def image_token_id(model: Model) -> int | None:
    """The token in whose place the model reads one of an image's embeddings."""
    return model.config.get("image_token_id", model.config.get("image_token_index"))
