"""Images. The library takes them only as pixels beside a prompt's text, and runs the processor and
the tokenizer again."""

import asyncio
import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
from tokenizers import Tokenizer

from tgi_trtllm._backends.llmapi.support import M_ROPE_MODELS
from tgi_trtllm._contract import Image, Request
from tgi_trtllm._images.loader import ImageLoader
from tgi_trtllm._model.model import Model

logger = logging.getLogger(__name__)

_SOFT_TOKEN = "<image_soft_token>"
_GEMMA_3 = rf"\n\n<start_of_image>(?:{_SOFT_TOKEN})+<end_of_image>\n\n"
_QWEN = r"(?:<\|image_pad\|>)+"
_TOKENS_OF_A_CHARACTER = 4


class _StraySoftToken(Exception):
    """Gemma 3 fills every such token in the prompts of a step from the step's images, and one too
    many ends the library's loop. The router keeps them out of a client's prompt, but an answer
    comes back as a prompt too: in a later segment, after its reasoning, or for a strict tool."""

    def __str__(self) -> str:
        return (
            f"the answer holds {_SOFT_TOKEN}, from which TensorRT-LLM cannot go on. Keep it out "
            "with logit_bias, or use --backend embedded"
        )


class TextPrompts:
    def __init__(self, model: Model, tokenizer_json: str, loader: ImageLoader) -> None:
        self._has_m_rope = model.config["model_type"] in M_ROPE_MODELS
        self._expansion = re.compile(_QWEN if self._has_m_rope else _GEMMA_3)
        self._tokenizer, self._family = Tokenizer.from_str(tokenizer_json), loader.family
        self._added = self._tokenizer.encode("").ids
        self._soft_token = None if self._has_m_rope else self._tokenizer.token_to_id(_SOFT_TOKEN)

    def is_needed(self, request: Request) -> bool:
        """Only a prompt of text gets M-RoPE's positions, and a batch fails if some lack them."""
        return self._has_m_rope or bool(request.images)

    def check_ids(self, ids: Sequence[int]) -> None:
        """For a prompt that goes as ids, and so has no image."""
        if self._soft_token is not None and self._soft_token in ids:
            raise _StraySoftToken

    def splits_character(self, sampled: Sequence[int]) -> bool:
        """If so, the answer cannot go on from its text."""
        return self._text(sampled[-_TOKENS_OF_A_CHARACTER:]).endswith("\ufffd")

    async def inputs(self, llm: Any, ids: list[int], request: Request, parameters: Any) -> Any:
        """For `generate_async`. Without `preprocess` that does the work, and holds up the loop."""
        inputs = await asyncio.to_thread(self._inputs, ids, request.images)
        if hasattr(llm, "preprocess"):
            return await asyncio.to_thread(llm.preprocess, inputs, parameters)
        return inputs

    def example(self) -> Request:
        ids = self._tokenizer.encode(self._family.marker).ids
        blank = Image(b"", 0, len(ids), {"pixels": np.zeros((64, 64, 3), np.uint8)})
        return Request(0, ids, 2, images=[blank])

    def tells_images_apart(self, llm: Any) -> bool:
        """Call after `example`. If the library fails to hash its first image, it goes on without
        hashes, and so reuses one image's cache for another."""
        is_hashed = getattr(llm.input_processor, "multimodal_hashing_supported", None)
        if self._has_m_rope and is_hashed is False:
            logger.warning("Serving text only, as TensorRT-LLM cannot hash this model's images")
            return False
        return True

    def _inputs(self, ids: list[int], images: Sequence[Image]) -> dict[str, Any]:
        if ids[: len(self._added)] == self._added:  # Its processor always adds these.
            ids = ids[len(self._added) :]
        text = self._expansion.sub(self._family.placeholder, self._text(ids))
        if self._soft_token is not None and _SOFT_TOKEN in text:  # Also if spelt in pieces.
            raise _StraySoftToken
        inputs: dict[str, Any] = {"prompt": text}
        if images:
            pictures = [PIL.Image.fromarray(image.inputs["pixels"]) for image in images]
            inputs["multi_modal_data"] = {"image": pictures}
        return inputs

    def _text(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))
