"""Batched, chunked prefill on the embedded engine. States leave the GPU while later steps run."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from tgi_trtllm._backends.hidden_states import Failure, HiddenStates, Prompt, Step
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._options import BackendOptions

_STEPS_AHEAD = 3
"""Steps' worth of tokens that the engine holds: one running, one queued, and one to choose from."""
_MEMORY_FRACTION = 0.9
"""The rest is for states on their way out."""


class EmbeddedReader:
    @staticmethod
    def load(folder: Path, options: BackendOptions, layers: tuple[int, ...]) -> "EmbeddedReader":
        fraction = min(options.cuda_memory_fraction or 1.0, _MEMORY_FRACTION)
        options = replace(options, cuda_graphs=False, cuda_memory_fraction=fraction)
        return EmbeddedReader(Engine.load(folder, options, aux_layers=layers))

    def __init__(self, engine: Engine) -> None:
        self.max_tokens = engine.limits.max_input_tokens
        self.vocab_size = engine.limits.vocab_size
        self._engine = engine

    def read(self, prompts: Iterable[Prompt]) -> Iterator[Step]:
        engine, waiting = self._engine, iter(prompts)
        budget = _STEPS_AHEAD * engine.config.max_batched_tokens
        lengths: dict[int, int] = {}
        states: dict[int, Tensor] = {}
        while True:
            while (budget > 0 or len(lengths) < 2) and (prompt := next(waiting, None)):
                number, ids = prompt
                engine.add(Request(number, ids, 1), capture=partial(states.__setitem__, number))
                lengths[number] = len(ids)
                budget -= len(ids)
            if not lengths:
                return
            step: Step = []
            for update in engine.step().as_updates():
                if update.end:
                    budget += lengths.pop(update.id)
                    outcome = HiddenStates(update.id, states.pop(update.id))
                    failed = update.end == "failed"
                    step.append(Failure(update.id, update.error) if failed else outcome)
            yield step

    def close(self) -> None:
        self._engine.close()
