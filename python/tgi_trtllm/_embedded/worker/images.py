"""Runs the vision tower for a step's chunks, and tells the batch where its results go."""

import logging
from collections import OrderedDict
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.kernels.attention.params import PREFILL_TILE, AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch, BatchImages, Rotation
from tgi_trtllm._embedded.models.vision.tower import Tower, TowerRun
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.step import ImagePart, StepInput, TowerSlice
from tgi_trtllm._embedded.worker.transfer import upload

_log = logging.getLogger(__name__)

_ACTIVATION_MARGIN = 1.25
"""Images of many sizes fragment the allocator's memory."""
_SMALL_GRAPHS = (16, 24, 48, PREFILL_TILE)
"""For a small image, or the end of one that an earlier chunk began."""


class ImageEncoder:
    """It keeps the latest results, so that an image's later chunks need no second run. Only rank 0
    runs the tower, and the others get its results."""

    def __init__(
        self, tower: Tower, attention: AttentionParams, config: EngineConfig, parallel: Parallel
    ) -> None:
        """`attention` is any of the decoder's layers: with M-RoPE they all rotate alike."""
        self.tower, self.support, self._parallel = tower, tower.support, parallel
        self._rope, self._rope_axes = attention.rope, attention.rope_axes
        self._device, self._dtype = config.device, config.dtype
        self._largest = min(tower.largest_tokens, config.max_total_tokens or tower.largest_tokens)
        self._room = self._largest + 2 * config.max_batched_tokens
        """In tokens."""
        self._results: OrderedDict[bytes, Tensor] = OrderedDict()
        self._under_way: tuple[bytes, TowerRun] | None = None
        self._encoded: Tensor
        # Those take decode tiles, which are causal.
        small = () if tower.bidirectional else _SMALL_GRAPHS
        self.graph_sizes = [
            size
            for size in config.graph_sizes
            if size in small or (size > PREFILL_TILE and size % PREFILL_TILE == 0)
        ]
        """They are few, since each lengthens the start."""
        most = max([config.max_batched_tokens, *self.graph_sizes])
        zeros = partial(torch.zeros, device=config.device)
        self._embeddings = zeros(tower.levels, most, tower.width, dtype=config.dtype)
        self._mask, self._ahead = zeros(most, dtype=torch.bool), zeros(most, dtype=torch.int32)
        self._shifts = zeros(most, 3, dtype=torch.int64)
        """Each token's time, row and column, relative to its position as text."""

    @torch.inference_mode()
    def profile(self) -> tuple[int, int]:
        """The GPU memory that is held between steps, and that of one run on the largest image."""
        if self._parallel.rank:
            return 0, 0
        inputs, tokens = self.tower.example(typical=True)
        torch.cuda.reset_peak_memory_stats(self._device)
        kept = self.tower.encode(inputs).nbytes * self._room // tokens
        peak = torch.cuda.max_memory_allocated(self._device)
        typical = peak - torch.cuda.memory_allocated(self._device)
        run = int(_ACTIVATION_MARGIN * typical * self._largest / tokens)
        if self.tower.pauses:
            before = torch.cuda.memory_allocated(self._device)
            (paused := TowerRun(self.tower, inputs)).advance(self.tower.pauses)
            kept += (torch.cuda.memory_allocated(self._device) - before) * self._largest // tokens
            del paused
        weights = sum(one.nbytes for one in self.tower.parameters())
        _log.info(
            "Images of up to %d tokens take up to %.2f GiB, which --language-model-only leaves to "
            "the KV cache",
            self._largest,
            (weights + kept + run) / 2**30,
        )
        return kept, run

    def encode(self, step: StepInput) -> dict[bytes, str]:
        """Makes the embeddings of the step's image tokens. Returns why the tower failed on any
        image. Such an image gets zeros, so that the step can run for the other sequences."""
        pieces, failed = [], dict[bytes, str]()
        for part in (part for chunk in step.chunks for part in chunk.images):
            if not (self._parallel.rank or part.key in self._results or part.key in failed):
                failed |= self._run(part)
            if part.key in self._results:
                self._results.move_to_end(part.key)
                pieces.append(self._results[part.key].narrow(1, part.first, len(part.offsets)))
            else:
                shape = self.tower.levels, len(part.offsets), self.tower.width
                pieces.append(torch.zeros(shape, dtype=self._dtype, device=self._device))
        self._encoded = self._parallel.broadcast(torch.cat(pieces, dim=1))
        return failed

    def pack(self, step: StepInput, tokens: int) -> None:
        """After `encode`, prepares `for_batch` for the step padded to `tokens`."""
        end, rows = step.decode_tokens, []
        shifts, ahead = np.zeros((tokens, 3), np.int64), np.zeros(tokens, np.int64)
        for chunk in step.chunks:
            where = slice(end, end := end + len(chunk.tokens))
            if chunk.token_shifts is not None:
                shifts[where] = chunk.token_shifts - chunk.rope_shift
            for part in chunk.images:
                rows.append(own := where.start + part.offsets)
                ahead[own] = _left_in_run(own)
        indexes = upload(np.concatenate(rows), self._device)
        self._embeddings[:, :tokens].zero_().index_copy_(1, indexes, self._encoded)
        del self._encoded
        self._mask.zero_().index_fill_(0, indexes, True)
        self._shifts[:tokens] = upload(shifts, self._device)
        self._ahead[:tokens] = upload(ahead, self._device, np.int32)

    def advance(self, work: TowerSlice) -> None:
        """Drops any other image that is under way. A chunk that has the image does what is left."""
        if work.key in self._results:
            return
        run = self._take_run(work.key) or TowerRun(self.tower, work.inputs)
        self._under_way = work.key, run
        try:
            run.advance(work.pause)
        except Exception:  # That chunk starts again, and reports it.
            self._under_way = None

    def for_batch(self, batch: Batch) -> BatchImages:
        """A CUDA graph can record this."""
        tokens, rotation = len(batch.tokens), None
        if self._rope is not None and (slot_shifts := batch.cache.rope_shifts) is not None:
            as_text = batch.positions + slot_shifts[batch.slots]
            positions = as_text[:, None] + self._shifts[:tokens]
            table = self._rope.gather(0, positions[:, self._rope_axes])
            rotation = Rotation(table, torch.arange(tokens, device=self._device))
        return BatchImages(
            self._mask[:tokens],
            self._embeddings[:, :tokens],
            self.tower.stand_in_token,
            rotation,
            self._ahead[:tokens] if self.tower.bidirectional else None,
        )

    def _take_run(self, key: bytes) -> TowerRun | None:
        if self._under_way is None or self._under_way[0] != key:
            return None
        (_, run), self._under_way = self._under_way, None
        return run

    def _run(self, part: ImagePart) -> dict[bytes, str]:
        try:
            run = self._take_run(part.key)
            result = run.finish() if run else self.tower.encode(part.inputs)
        except torch.OutOfMemoryError:
            return {
                part.key: "the GPU has too little memory left for this image; send a smaller one, "
                "or lower --cuda-memory-fraction"
            }
        except Exception as cause:  # The tower's code is not ours, and may raise anything.
            _log.exception("The vision tower failed")
            return {part.key: f"the vision tower failed on an image ({type(cause).__name__})"}
        if (made := result.shape[1]) != part.tokens:
            return {part.key: f"the prompt has {part.tokens} placeholders for an image of {made}"}
        held = part.tokens + sum(one.shape[1] for one in self._results.values())
        while held > self._room and self._results:
            held -= self._results.popitem(last=False)[1].shape[1]
        self._results[part.key] = result
        return {}


def _left_in_run(rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each of these rising numbers, how many follow it without a gap."""
    run_ends = rows[np.append(np.diff(rows) > 1, True)]
    return np.asarray(run_ends[run_ends.searchsorted(rows)] - rows)
