"""Compiles the GPU kernels side by side, where first use would compile them one after another."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.sample import sample
from tgi_trtllm._embedded.kernels.sample.reference import SamplerInput
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.worker.batch import ATTENTION_SIZES, Shape
from tgi_trtllm._embedded.worker.state import DeviceState
from tgi_trtllm._embedded.worker.transfer import upload


def precompile(model: CausalModel, state: DeviceState) -> None:
    """Runs each kind of work on padding, on a thread of its own. Compilers release the GIL."""
    device = state.device

    def padding(tokens: int) -> Batch:
        shape = Shape.padded(tokens)
        return state.batch(upload(shape.blank(state.padding_slot), device), shape)

    def forward(tokens: int) -> None:
        model.forward(padding(tokens))

    def head(tokens: int) -> None:
        model.logits(model.embedding[:tokens].clone(), padding(tokens))

    def sampler(dtype: torch.dtype) -> None:
        logits = torch.zeros(1, model.vocab_size, dtype=dtype, device=device)
        how = SamplerInput(state.options[:1], state.seeds[:1], state.last_position[:1])
        sample(state.gpu, logits, how)

    def run(job: Callable[[], None]) -> None:
        with torch.cuda.device(device), torch.inference_mode():
            job()

    jobs: list[Callable[[], None]] = []
    jobs += [partial(forward, tokens) for tokens in sorted(ATTENTION_SIZES | model.kernel_sizes)]
    jobs += [partial(head, tokens) for tokens in (1, 2)]
    jobs += [partial(sampler, dtype) for dtype in {model.embedding.dtype, torch.float32}]
    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(run, jobs))
