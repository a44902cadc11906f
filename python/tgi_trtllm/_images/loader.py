"""What the router calls, from threads of its own, with the files of a request's images."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from hashlib import sha256
from itertools import islice

from tgi_trtllm._errors import UserError
from tgi_trtllm._images.cache import ImageCache
from tgi_trtllm._images.families import FAMILIES, family_of, image_token_id
from tgi_trtllm._images.workers import Processed, Settings, Workers
from tgi_trtllm._model.model import Model
from tgi_trtllm._model.processor import PROCESSOR_FILES
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._options.flag import json_object

_log = logging.getLogger(__name__)

_WORKERS = min(os.cpu_count() or 1, 8)
_LEAST_BYTES_IN_USE = 4 << 30
"""What requests may hold, however small the cache."""
_PIXELS_OF_A_REQUEST = 8
"""In times the limit for one image."""
_WAIT_SECONDS = 0.02


class ImageLoader:
    def __init__(self, settings: Settings, cache_bytes: int) -> None:
        self.family, self.token_id = FAMILIES[settings.model_type], settings.token_id
        self._max_pixels = _PIXELS_OF_A_REQUEST * settings.max_pixels
        self._max_bytes = max(cache_bytes, _LEAST_BYTES_IN_USE)
        self._cache = ImageCache(cache_bytes)
        self._workers = Workers(settings)
        self._threads = ThreadPoolExecutor(_WORKERS, "images")
        self._is_changed = bool(settings.processor_kwargs)
        self._closed = False

    def start(self) -> bool:
        """Call once. A model whose processor is unusable still serves text."""
        if fault := self._workers.wait():
            reason = " ".join(fault.split()).rstrip(".")
            if self._is_changed:
                raise UserError(f"The image processor refuses --mm-processor-kwargs: {reason}.")
            _log.warning("Serving text only, as the image processor cannot be loaded: %s", reason)
        return not fault

    def wait_for_room(self) -> bool:
        """False if running requests still hold too much after a moment."""
        if self._closed or self._cache.trim() <= self._max_bytes:
            return True
        time.sleep(_WAIT_SECONDS)
        return False

    def load(self, files: Sequence[bytes], max_tokens: int) -> list[tuple[str, int, Processed]]:
        """It stops after the image that takes them past `max_tokens`."""
        futures = map(self._submit, files)
        ahead = deque(islice(futures, _WORKERS))
        loaded: list[tuple[str, int, Processed]] = []
        tokens = pixels = 0
        while ahead and tokens <= max_tokens:
            try:
                image = ahead.popleft().result()
            except UserError as fault:
                raise UserError(f"has an image (number {len(loaded) + 1}) that {fault}") from None
            loaded.append((image.expansion, image.tokens, image))
            tokens, pixels = tokens + image.tokens, pixels + image.pixels
            if pixels > self._max_pixels:
                raise UserError(
                    f"has images of more than {self._max_pixels:,} pixels in all, which is "
                    f"{_PIXELS_OF_A_REQUEST} times --max-image-pixels; scale them down"
                )
            ahead.extend(islice(futures, 1))
        return loaded

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._workers.close()

    def _submit(self, file: bytes) -> Future[Processed]:
        digest = sha256(file).digest()
        return self._cache.get(
            digest, lambda: self._threads.submit(self._workers.process, file, digest)
        )


@contextmanager
def open_loader(
    model: Model,
    options: BackendOptions,
    limits: Mapping[str, int] | None,
    *,
    wants_pixels: bool = False,
) -> Iterator[ImageLoader | None]:
    """None for a model that takes only text, or without the router's `limits`. The processor loads
    in the background until `start`, so enter this before loading the model."""
    token_id = image_token_id(model)
    if limits is None or family_of(model) is None:
        yield None
    elif token_id is None or not any((model.folder / name).exists() for name in PROCESSOR_FILES):
        lacks = "image_token_id" if token_id is None else PROCESSOR_FILES[0]
        _log.warning("Serving text only, as %s has no %s", model.id, lacks)
        yield None
    else:
        folders = str(model.folder.absolute()), str(model.tokenizer_folder.absolute())
        kind, pixels = model.config["model_type"], limits["max_pixels"]
        changes = json_object("--mm-processor-kwargs", options.mm_processor_kwargs)
        settings = Settings(kind, *folders, changes, token_id, pixels, wants_pixels)
        with closing(ImageLoader(settings, limits["cache_bytes"])) as loader:
            yield loader
