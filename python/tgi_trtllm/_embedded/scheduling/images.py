"""Where a prompt's images lie, and what that means for its chunks and its positions."""

from dataclasses import dataclass
from math import ceil
from struct import pack

import numpy as np
from numpy.typing import NDArray

from tgi_trtllm._contract import Image, Request
from tgi_trtllm._embedded.cache.manager import ImageSpan
from tgi_trtllm._embedded.step import Capacity, ImagePart, TowerSlice


class ImageMismatch(Exception):
    """A request's images cannot be served. It says why."""


@dataclass(frozen=True, slots=True)
class PlacedImage:
    image: Image
    key: bytes
    """The same for two images only if they have the same embeddings, as many places, and one
    cache namespace: a tower that need not run would tell of another tenant's image."""
    positions: NDArray[np.int64]
    """Of the tokens that its embeddings replace."""
    grid: tuple[int, int] | None
    """With M-RoPE: its height and width, in tokens."""
    bidirectional: bool

    def spans(self, salt: bytes = b"") -> list[ImageSpan]:
        """Only the tokens of one crop see each other."""
        if not self.bidirectional:
            return [ImageSpan(self.image.start, self.image.end, self.key + salt, whole=False)]
        crops = np.split(self.positions, 1 + (np.diff(self.positions) > 1).nonzero()[0])
        return [ImageSpan(int(one[0]), int(one[-1]) + 1, self.key + salt, True) for one in crops]

    @property
    def rope_shift(self) -> int:
        """It advances RoPE's position only by its longer side."""
        return max(self.grid) - len(self.positions) if self.grid else 0


class TowerPacer:
    """Spreads the tower's work on an image that is larger than a step over several steps, so that
    streams go on meanwhile. That work grows with the square of the image's tokens."""

    def __init__(self, capacity: Capacity) -> None:
        self._step_tokens = capacity.max_batched_tokens
        self._pauses = capacity.images.pauses if capacity.images else 0
        self._key, self._pause = b"", 0
        """The one image that the worker has under way, and how far."""

    def unready(self, images: list[PlacedImage], start: int, end: int) -> PlacedImage | None:
        """The first image of this span on which the tower has more than one slice left to do."""
        for one in images:
            if start < one.image.end and one.image.start < end and self._next(one) < self._pauses:
                return one
        return None

    def slice(self, one: PlacedImage) -> TowerSlice:
        self._key, self._pause = one.key, self._next(one)
        return TowerSlice(one.key, one.image.inputs, self._pause)

    def _next(self, one: PlacedImage) -> int:
        share = ceil(self._pauses * (self._step_tokens / len(one.positions)) ** 2)
        return share + (self._pause if one.key == self._key else 0)


def place_images(request: Request, capacity: Capacity) -> list[PlacedImage]:
    """Raises `ImageMismatch` for a request that could never be computed."""
    if not request.images:
        return []
    if (support := capacity.images) is None:
        raise ImageMismatch("this model is served without images")
    is_placeholder = np.asarray(request.prompt) == support.token_id
    placed, previous_end = [], 0
    for number, image in enumerate(request.images, 1):
        positions = image.start + is_placeholder[image.start : image.end].nonzero()[0]
        if not (previous_end <= image.start < image.end <= len(is_placeholder) and len(positions)):
            raise ImageMismatch(f"the prompt has no placeholders for image {number}")
        key = image.digest + pack("<QQ", len(positions), request.cache_namespace)
        grid = _grid(image, support.patches_per_side, len(positions))
        placed.append(PlacedImage(image, key, positions, grid, bool(support.bidirectional_tokens)))
        previous_end = image.end
    if stray := int(is_placeholder.sum()) - sum(len(one.positions) for one in placed):
        raise ImageMismatch(f"the prompt has {stray} image placeholders that belong to no image")
    size = max(
        (end - start for one in placed for start, end, _, whole in one.spans() if whole), default=0
    )
    if size > (most := support.bidirectional_tokens):
        raise ImageMismatch(f"an image has {size} tokens, and this model takes {most}")
    if size > capacity.max_batched_tokens:
        raise ImageMismatch(
            f"this model computes an image's {size} tokens in one step; raise "
            "--max-batch-prefill-tokens"
        )
    return placed


def parts_in(images: list[PlacedImage], start: int, end: int) -> list[ImagePart]:
    """Those of a chunk."""
    parts = []
    for one in images:
        first, last = one.positions.searchsorted([start, end]).tolist()
        if first < last:
            offsets = one.positions[first:last] - start
            parts.append(ImagePart(one.key, one.image.inputs, len(one.positions), first, offsets))
    return parts


def rope_shift(images: list[PlacedImage], position: int) -> int:
    """What M-RoPE adds to the position of text here."""
    return sum(one.rope_shift for one in images if one.image.end <= position)


def rope_shifts(images: list[PlacedImage], start: int, end: int) -> NDArray[np.int64]:
    """[tokens, 3]: the same for each token of a chunk, in time, row and column."""
    shifts = np.zeros((end - start, 3), np.int64)
    for one in images:
        first, last = one.image.start, one.image.end
        shifts[max(last - start, 0) :] += one.rope_shift
        if one.grid and first < end and start < last:
            index = np.arange(max(first, start), min(last, end)) - first
            within = np.stack([np.zeros_like(index), *np.divmod(index, one.grid[1])], axis=1)
            shifts[index + first - start] += within - index[:, None]
    return shifts


def _grid(image: Image, patches_per_side: int | None, tokens: int) -> tuple[int, int] | None:
    if patches_per_side is None:
        return None
    patches = np.ravel(image.inputs.get("image_grid_thw", ()))
    height, width = (patches[1:] // patches_per_side).tolist() if len(patches) == 3 else (0, 0)
    if not height * width == tokens == image.end - image.start:
        raise ImageMismatch(
            f"the prompt has {tokens} placeholders for an image of {height} by {width} tokens"
        )
    return height, width
