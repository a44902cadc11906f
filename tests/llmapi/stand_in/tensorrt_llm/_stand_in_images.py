"""The library's input processors for Qwen3-VL and Gemma 3."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from tensorrt_llm._stand_in_release import fault
from tgi_trtllm._contract import Image
from tgi_trtllm._images.families import FAMILIES


@dataclass
class Prompt:
    ids: list
    images: list = field(default_factory=list)
    has_positions: bool = False
    """Those of M-RoPE, which only the input processor gives."""


class InputProcessor:
    def __init__(self, folder, tokenizer):
        self._folder, self._tokenizer = Path(folder), tokenizer
        config = json.loads((self._folder / "config.json").read_text())
        self._family = FAMILIES.get(config.get("model_type"))
        self.image_token = config.get("image_token_id", config.get("image_token_index"))
        self.has_m_rope = config.get("model_type") == "qwen3_vl"
        self.multimodal_hashing_supported = None
        self._fails_to_hash = fault() == "hash"

    @cached_property
    def _processor(self):
        from tgi_trtllm._images.processor import Processor

        return Processor(self._family, self._folder, self._folder, {})

    def __call__(self, inputs):
        """It adds the tokenizer's special tokens, whatever the sampling parameters say."""
        pictures = inputs.get("multi_modal_data", {}).get("image", [])
        first, *texts = inputs["prompt"].split(self._family.placeholder)
        if pictures and self.multimodal_hashing_supported is None:
            self.multimodal_hashing_supported = not self._fails_to_hash
        results = [self._processor(picture) for picture in pictures]
        expanded = (result[1] + text for result, text in zip(results, texts, strict=True))
        ids = self._tokenizer.encode(first + "".join(expanded))
        places, images = [at for at, id in enumerate(ids) if id == self.image_token], []
        for picture, (own, _, arrays) in zip(pictures, results, strict=True):
            count = own.count(self.image_token)
            # With the place, since unlike our engine it runs the tower for each of a prompt's.
            digest = sha256(picture.convert("RGBA").tobytes()).digest() + b"%d" % places[0]
            digest *= self.multimodal_hashing_supported
            images.append(Image(digest, places[0], places[count - 1] + 1, arrays))
            del places[:count]
        return Prompt(ids, images, self.has_m_rope)
