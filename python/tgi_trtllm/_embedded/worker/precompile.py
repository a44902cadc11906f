"""Compiles the GPU kernels side by side, where first use would compile them one after another."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Lock
from types import SimpleNamespace

import torch

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel, defer_launches
from tgi_trtllm._embedded.kernels.sample import sample
from tgi_trtllm._embedded.kernels.sample.reference import SamplerInput
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.weights.formats.dense import DenseLinear
from tgi_trtllm._embedded.worker.batch import ATTENTION_SIZES, Shape
from tgi_trtllm._embedded.worker.state import DeviceState
from tgi_trtllm._embedded.worker.transfer import upload


def precompile(model: CausalModel, state: DeviceState, most_tokens: int) -> None:
    """Runs each kind of work on padding, on a thread of its own. Compilers release the GIL."""
    device = state.device

    def padding(tokens: int) -> Batch:
        shape = Shape.padded(tokens)
        return state.batch(upload(shape.blank(state.padding_slot), device), shape)

    def forward(tokens: int) -> None:
        model.forward(padding(tokens))

    def head(tokens: int) -> None:
        hidden = torch.zeros(tokens, model.hidden_size, dtype=model.dtype, device=device)
        model.logits(hidden, padding(tokens))

    def sampler(dtype: torch.dtype) -> None:
        logits = torch.zeros(1, model.vocab_size, dtype=dtype, device=device)
        how = SamplerInput(state.options[:1], state.seeds[:1], state.last_position[:1])
        sample(state.gpu, logits, how)

    def run(job: Callable[[], None]) -> None:
        with torch.cuda.device(device), torch.inference_mode():
            job()

    jobs: list[Callable[[], None]] = []
    sizes = sorted(ATTENTION_SIZES | model.kernel_sizes)
    jobs += [partial(forward, tokens) for tokens in sizes if tokens <= most_tokens]
    jobs += [partial(head, tokens) for tokens in DenseLinear.kernel_sizes]
    jobs += [partial(sampler, dtype) for dtype in {model.dtype, torch.float32}]
    with launchers_kept_apart():
        run_side_by_side([partial(run, job) for job in jobs])


def run_side_by_side(jobs: Sequence[Callable[[], None]]) -> None:
    """Their CUDA kernels are compiled and loaded, but not launched, so that no job waits for one
    before it reaches the next. That leaves activations unset, as those of padding may be."""
    kernels: dict[int, Kernel] = {}
    builds: dict[str, Future[bytes]] = {}
    lock = Lock()

    def start(kernel: Kernel) -> None:
        with lock:
            kernels[id(kernel)] = kernel
            if kernel.source not in builds:
                builds[kernel.source] = compilers.submit(kernel.compile)

    with (
        ThreadPoolExecutor() as compilers,
        ThreadPoolExecutor(len(jobs), initializer=defer_launches.set, initargs=(start,)) as threads,
    ):
        list(threads.map(lambda job: job(), jobs))
    for kernel in kernels.values():
        builds[kernel.source].result()
        kernel.load()


@contextmanager
def launchers_kept_apart() -> Iterator[None]:
    """Triton 3.6 builds a C module to launch each kernel, all under one name. Python then reloads
    one into another's module object, and a thread could get another kernel's launcher."""
    from triton.runtime import build

    load, lock = getattr(build, "_load_module_from_path", None), Lock()
    if load is None:
        yield
        return

    def load_a_copy(name: str, path: str) -> SimpleNamespace:
        with lock:
            return SimpleNamespace(**vars(load(name, path)))

    build._load_module_from_path = load_a_copy
    try:
        yield
    finally:
        build._load_module_from_path = load
