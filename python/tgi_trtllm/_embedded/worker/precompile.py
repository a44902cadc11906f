"""Compiles the GPU kernels side by side, where first use would compile them one after another."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from tgi_trtllm._embedded.kernels.operands import SamplerInput
from tgi_trtllm._embedded.kernels.reference import Kernels
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.worker.batch import Shape
from tgi_trtllm._embedded.worker.state import State
from tgi_trtllm._embedded.worker.transfer import upload

_ROWS = (1, 2, 16, 32, 64, 320)
"""One batch size for each kind of product and of attention."""


def precompile(model: CausalModel, kernels: Kernels, state: State) -> None:
    """Runs each kind of work on padding, on a thread of its own. Compilers release the GIL."""
    device = state.device

    def forward(rows: int) -> None:
        shape = Shape.padded(rows)
        model.forward(state.batch(upload(shape.blank(state.padding_slot), device), shape))

    def head(rows: int) -> None:
        model.logits(model.embedding[:rows].clone())

    def draw(dtype: torch.dtype) -> None:
        logits = torch.zeros(1, model.vocab_size, dtype=dtype, device=device)
        kernels.draw(
            logits, SamplerInput(state.options[:1], state.seeds[:1], state.last_position[:1])
        )

    def run(job: Callable[[], None]) -> None:
        with torch.cuda.device(device), torch.inference_mode():
            job()

    jobs: list[Callable[[], None]] = [partial(forward, rows) for rows in _ROWS]
    jobs += [partial(head, rows) for rows in _ROWS[:2]]
    jobs += [partial(draw, dtype) for dtype in {model.embedding.dtype, torch.float32}]
    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(run, jobs))
