"""Gathers prompts' auxiliary hidden states in host memory, on a stream beside the model's."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_trtllm._embedded.step import PrefillChunk, StepInput


class StateCollector:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._lengths: dict[int, int] = {}
        self._states: dict[int, Tensor] = {}

    def apply(self, step: StepInput) -> None:
        for setup in step.admitted:
            self._states.pop(setup.slot, None)
            self._lengths[setup.slot] = setup.prompt_length if setup.captures else 0

    def take(self, chunk: PrefillChunk, states: Tensor) -> NDArray[np.uint8] | None:
        """`states` starts at the chunk's first token. After the last chunk this returns the whole
        prompt's, which are valid once `wait` has returned."""
        if not (length := self._lengths[chunk.slot]):
            return None
        states = states[: len(chunk.tokens)]
        if chunk.slot not in self._states:
            shape = (length, *states.shape[1:])
            gathered = torch.empty(shape, dtype=states.dtype, pin_memory=states.is_cuda)
            self._states[chunk.slot] = gathered
        self._copy(states, self._states[chunk.slot][chunk.start : chunk.start + len(states)])
        if chunk.next_token is not None:
            return None
        return self._states.pop(chunk.slot).view(torch.uint8).numpy()

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _copy(self, states: Tensor, target: Tensor) -> None:
        if self._stream is None:
            target.copy_(states)
            return
        # The next step may overwrite `states` before the other stream has read them.
        kept = states.clone()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(kept, non_blocking=True)
        kept.record_stream(self._stream)
