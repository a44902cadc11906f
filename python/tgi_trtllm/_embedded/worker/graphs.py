"""Records a function as CUDA graphs, so that a small step costs one launch, not hundreds."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.worker.transfer import staged, upload
from tgi_trtllm._progress import track

_Result = TypeVar("_Result")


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
    ) -> None:
        """They also share their memory with those `beside` them."""
        self._function = function
        self._sizes = sizes
        self._device = device
        self._recorded: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, _Result]] = {}
        self._pool: Any = None
        if device.type == "cuda":
            self._pool = beside._pool if beside else torch.cuda.graph_pool_handle()
            self._record(blank)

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

    def _record(self, blank: Callable[[int], NDArray[np.int64]]) -> None:
        inputs = {size: upload(blank(size), self._device) for size in self._sizes}
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            # The largest goes first, so that the others fit into the memory that it took.
            for size in track(self._sizes[::-1], "Recording CUDA graphs"):
                # Compiling and cuBLAS's set-up must not happen while recording.
                self._function(inputs[size], size)
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    result = self._function(inputs[size], size)
                finally:
                    graph.capture_end()
                self._recorded[size] = graph, inputs[size], result
        torch.cuda.synchronize()
