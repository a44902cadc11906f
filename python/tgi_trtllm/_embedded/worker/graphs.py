"""Records a function as CUDA graphs, so that a small step costs one launch, not hundreds."""

import logging
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.kernels.attention.params import PREFILL_TILE
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.models.decoder import Decoder
from tgi_trtllm._embedded.worker.transfer import staged, upload
from tgi_trtllm._progress import track

_log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


def early_stop_sizes(
    model: CausalModel, aux_layers: Sequence[int], config: EngineConfig
) -> tuple[int, ...] | None:
    """The graphs of steps that stop after their last cache write, or None if no step may.

    A full step of prefill has one, unless it is so long that launches do not matter.
    """
    if not isinstance(model, Decoder) or aux_layers or config.max_loras:
        return None
    largest, full = max(config.graph_sizes, default=0), config.max_batched_tokens
    return (full,) if max(largest, PREFILL_TILE) < full <= 2 * largest else ()


class Graphs(Generic[_Result]):
    """`function(packed, size)` for each of `sizes`; a batch is padded up to the next one.

    The graphs share their memory, so a result is valid only until the next replay. On the CPU
    nothing is recorded and the function just runs, padding and all.
    """

    def __init__(
        self,
        function: Callable[[Tensor, int], _Result],
        blank: Callable[[int], NDArray[np.int64]],
        sizes: Sequence[int],
        device: torch.device,
        beside: "Graphs[_Result] | None" = None,
        *,
        may_wait: bool = False,
    ) -> None:
        """They also share their memory with those `beside` them. If the function `may_wait` for the
        device, and does, there are no graphs and no sizes."""
        self._function = function
        self._sizes = sizes
        self._device = device
        self._recorded: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, _Result]] = {}
        self._pool: Any = None
        if device.type == "cuda":
            self._pool = beside._pool if beside else torch.cuda.graph_pool_handle()
            # PyTorch reuses a pool's memory only on the stream that freed it.
            self._stream: Any = beside._stream if beside else torch.cuda.Stream()
            self._record(blank, may_wait)

    def sizes_for(self, tokens: int) -> Sequence[int]:
        """Those that are large enough, smallest first."""
        return self._sizes[bisect_left(self._sizes, tokens) :]

    def replay(self, packed: NDArray[np.int64], size: int) -> _Result:
        if size not in self._recorded:
            return self._function(upload(packed, self._device), size)
        graph, inputs, result = self._recorded[size]
        inputs.copy_(staged(packed, self._device), non_blocking=True)
        graph.replay()
        return result

    def _record(self, blank: Callable[[int], NDArray[np.int64]], may_wait: bool) -> None:
        inputs = {size: upload(blank(size), self._device) for size in self._sizes}
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # The largest goes first, so that the others fit into the memory that it took.
            for size in track(self._sizes[::-1], "Recording CUDA graphs"):
                # Compiling and cuBLAS's set-up must not happen while recording.
                self._function(inputs[size], size)
                try:
                    self._capture(inputs[size], size, may_wait)
                except RuntimeError as error:
                    if not may_wait or isinstance(error, torch.OutOfMemoryError):
                        raise
                    _log.warning(
                        "Small steps will be slow: no CUDA graph can record this model's code (%s)",
                        str(error).partition("\n")[0],
                    )
                    self._sizes, self._recorded = (), {}
                    break
        torch.cuda.synchronize()

    def _capture(self, inputs: Tensor, size: int, may_wait: bool) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            with _refusing_to_wait() if may_wait else nullcontext():
                result = self._function(inputs, size)
        finally:
            graph.capture_end()
        self._recorded[size] = graph, inputs, result


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """PyTorch then raises before CUDA sees the wait, so the capture can still be ended cleanly."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
