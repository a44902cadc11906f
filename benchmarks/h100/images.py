"""A 1024 x 1024 photograph through HTTP, beside as many tokens of text.

The shape is dense: with random weights, an image's tokens might choose fewer experts than text.
"""

import base64
import io
import json
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import numpy as np
from PIL import Image

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import save_model
from benchmarks.h100.served import serve
from benchmarks.h100.shapes import SHAPES

_NAME = "qwen3.5-27b-fp8"
_SIDE = 1024
_LONE_REQUESTS, _STREAMS, _OUTPUT_TOKENS = 9, 32, 128
_MARKER = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>")
_TOWER = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "patch_size": 16,
}
_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    f"{{{{ part.text if part.type == 'text' else '{''.join(_MARKER)}' }}}}"
    "{% endfor %}{% endif %}{% endfor %}Describe it."
)


def measure_images(llama: Path) -> Iterator[Figure]:
    """No image and no text comes twice, so no cache helps."""
    model = _save(llama.parent / "images", SHAPES[_NAME])
    photos = [_photo(seed) for seed in range(_LONE_REQUESTS + _STREAMS)]
    images = [_image_part(photo) for photo in photos]
    with serve(model) as (server, _):
        ask = partial(_ask, server.http)
        tokens = ask(_image_part(_photo(len(photos))), 1)
        letters = tokens - ask(_text_part(0, 1), 1) + 1
        texts = [_text_part(seed, letters) for seed in range(len(images) + 1)]
        if ask(texts.pop(), 1) != tokens:
            raise RuntimeError("the text has not as many tokens as the image")
        first_ms = {}
        for name, parts in {"text": texts, "image": images}.items():
            lone, crowd = parts[:_LONE_REQUESTS], parts[-_STREAMS:]
            first_ms[name] = _median_ms(partial(ask, new_tokens=1), lone)
            label = f"{_NAME}, {name}"
            yield Figure(f"{label}, first token of {tokens:,}", first_ms[name], "ms")
            started = time.perf_counter()
            with ThreadPoolExecutor(_STREAMS) as threads:
                list(threads.map(partial(ask, new_tokens=_OUTPUT_TOKENS), crowd))
            speed = _STREAMS * _OUTPUT_TOKENS / (time.perf_counter() - started)
            label += f", {_STREAMS} at once, {tokens}/{_OUTPUT_TOKENS}"
            yield Figure(label, speed, "tokens/s")
    processing, tower = _alone_ms(model, photos[:_LONE_REQUESTS])
    yield Figure("Decoding and preprocessing alone, on one core", processing, "ms")
    yield Figure("The vision tower alone, with its upload", tower, "ms")
    added = first_ms["image"] - first_ms["text"]
    note = f"{added / (processing + tower):.2f} times those two"
    yield Figure("What the image adds to the first token", added, "ms", note)
    encoding = _median_ms(lambda part: httpx.Request("POST", "/", json=part), images)
    yield Figure("Of that, the client's own encoding of the JSON", encoding, "ms")


def _ask(http: httpx.Client, part: dict[str, Any], new_tokens: int) -> int:
    """Returns the prompt's tokens."""
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": new_tokens}
    answer = http.post("/v1/chat/completions", json=body | {"temperature": 0, "ignore_eos": True})
    if answer.is_error:
        raise RuntimeError(answer.text)
    return int(answer.json()["usage"]["prompt_tokens"])


def _alone_ms(model: Path, photos: list[bytes]) -> tuple[float, float]:
    import torch

    from tgi_trtllm._embedded.kernels.dispatch import Gpu
    from tgi_trtllm._embedded.models.vision.qwen import QwenTower
    from tgi_trtllm._images.decoding import decode
    from tgi_trtllm._images.families import FAMILIES
    from tgi_trtllm._images.processor import Processor
    from tgi_trtllm._model.config import transformers_config

    torch.set_num_threads(1)
    processor = Processor(FAMILIES["qwen3_5"], model, model, {})
    processing = _median_ms(lambda photo: processor(decode(photo, _SIDE**2)), photos)
    with torch.device("cuda"):
        tower = QwenTower(transformers_config(json.loads((model / "config.json").read_text())))
    tower.bfloat16().requires_grad_(False)
    tower.gpu = Gpu.of(torch.device("cuda", 0))
    *_, inputs = processor(decode(photos[0], _SIDE**2))
    return processing, _median_ms(lambda _: tower.encode(inputs)[0, 0, 0].item(), photos)


def _median_ms(function: Callable[[Any], object], arguments: Iterable[Any]) -> float:
    times = []
    for argument in arguments:
        started = time.perf_counter()
        function(argument)
        times.append(1000 * (time.perf_counter() - started))
    return median(times)


def _photo(seed: int) -> bytes:
    """Blurred noise, which makes a JPEG of a photograph's size."""
    noise = np.random.default_rng(seed).integers(256, size=(96, 96, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((_SIDE, _SIDE)).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _image_part(photo: bytes) -> dict[str, Any]:
    url = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _text_part(seed: int, tokens: int) -> dict[str, Any]:
    """The tokenizer makes a token of each letter."""
    letters = np.random.default_rng(seed).integers(ord("a"), ord("z"), tokens, np.uint8)
    return {"type": "text", "text": letters.tobytes().decode()}


def _save(folder: Path, text: dict[str, Any]) -> Path:
    end = text["vocab_size"] - 1
    config = {
        "model_type": "qwen3_5",
        "text_config": text | {"eos_token_id": end},
        "vision_config": _TOWER | {"out_hidden_size": text["hidden_size"]},
        "quantization_config": text["quantization_config"],
        "image_token_id": end - 2,
        "torch_dtype": "bfloat16",
    }
    save_model(folder, config, _MARKER)
    (folder / "preprocessor_config.json").write_text(json.dumps(_PROCESSOR))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return folder
