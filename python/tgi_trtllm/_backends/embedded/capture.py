"""Batched, chunked prefill on the embedded engine. States leave the GPU while it reads on."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tgi_trtllm._backends.hidden_states import Failure, HiddenStates, Prompt
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._embedded.scheduling.schedule import Chunk
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import BackendOptions

_STEPS_AHEAD = 3
"""Steps' worth of tokens that the engine holds: one running, one queued, and one to choose from."""
_MEMORY_FRACTION = 0.9
"""The rest is for states on their way out."""


class EmbeddedReader:
    @staticmethod
    def load(
        folder: Path, config: dict[str, Any], options: BackendOptions, taps: tuple[int, ...]
    ) -> "EmbeddedReader":
        fraction = min(options.cuda_memory_fraction or 1.0, _MEMORY_FRACTION)
        options = replace(options, cuda_graphs=False, cuda_memory_fraction=fraction)
        try:
            return EmbeddedReader(
                Engine(folder, config, replace(resolve(options, config), taps=taps))
            )
        except torch.OutOfMemoryError as error:
            raise UserError(
                "The model does not fit into the GPU's free memory. Stop what else uses the GPU, "
                "or use --quantize fp8."
            ) from error

    def __init__(self, engine: Engine) -> None:
        self.max_tokens = engine.limits.max_input_tokens
        self.vocab_size = engine.limits.vocab_size
        self._engine = engine
        device = engine.settings.device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def read(self, prompts: Iterable[Prompt]) -> Iterator[HiddenStates | Failure]:
        engine, waiting = self._engine, iter(prompts)
        budget = _STEPS_AHEAD * engine.settings.max_batched_tokens
        reading: dict[int, _Collector] = {}
        while True:
            while (budget > 0 or len(reading) < 2) and (row := next(waiting, None)):
                reading[row.number] = collector = _Collector(row, self._stream)
                engine.add(Request(row.number, row.ids, 1), sink=collector.take)
                budget -= len(row.ids)
            if not reading:
                return
            for update in engine.step().as_updates():
                if update.end:
                    collector = reading.pop(update.id)
                    budget += len(collector.row.ids)
                    failed = update.end == "failed"
                    yield Failure(update.id, update.error) if failed else collector.states()

    def close(self) -> None:
        self._engine.close()


class _Collector:
    """Gathers one row's chunks in host memory."""

    def __init__(self, row: Prompt, stream: torch.cuda.Stream | None) -> None:
        self.row = row
        self._stream = stream
        self._states = torch.empty(0)
        self._copied = torch.cuda.Event(blocking=True) if stream is not None else None

    def take(self, chunk: Chunk, states: Tensor) -> None:
        if not len(self._states):
            shape = (len(self.row.ids), *states.shape[1:])
            self._states = torch.empty(shape, dtype=states.dtype, pin_memory=states.is_cuda)
        target = self._states[chunk.start : chunk.end]
        if self._stream is None:
            target.copy_(states)
            return
        # The next step may overwrite `states` before the other stream has read them.
        kept = states.clone()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            target.copy_(kept, non_blocking=True)
        kept.record_stream(self._stream)
        self._stream.record_event(self._copied)

    def states(self) -> HiddenStates:
        if self._copied is None:
            return HiddenStates(self.row.number, self._states)
        return HiddenStates(self.row.number, self._states, self._copied.synchronize)
