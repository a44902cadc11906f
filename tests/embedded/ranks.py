"""Workers in processes of their own, driven by nothing but the step's messages."""

import io
import multiprocessing
import os
import pickle
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

import torch

from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.worker.loading import load_worker
from tgi_trtllm._options import BackendOptions

_SECONDS = 120


class PlainData(pickle.Unpickler):
    """Refuses every class but the messages', arrays and sampling options."""

    def find_class(self, module, name):
        ours = module == "tgi_trtllm._embedded.step" or name == "Sampling"
        assert ours or module.startswith("numpy"), f"{module}.{name} crossed the boundary"
        return super().find_class(module, name)


def receive(pipe):
    assert pipe.poll(_SECONDS), "the other process has gone quiet"
    return PlainData(io.BytesIO(pipe.recv_bytes())).load()


def serve(pipe, rank, size, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{rendezvous}", timedelta(seconds=_SECONDS), size, rank
    )
    while True:
        worker = load_worker(*pipe.recv(), Parallel(rank, size))
        pipe.send((worker.capacity, parameter_bytes(worker.model.blocks)))
        while message := receive(pipe):
            method, *arguments = message
            if (result := getattr(worker, method)(*arguments)) is not None:
                pipe.send(result)


def parameter_bytes(value):
    """Of the matrices, counting all that each keeps allocated."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes() if value.dim() > 1 else 0
    if isinstance(value, list):
        return sum(map(parameter_bytes, value))
    fields = getattr(value, "__dataclass_fields__", {}).keys() - {"rope"}
    return sum(parameter_bytes(getattr(value, name)) for name in fields)


class RemoteRanks:
    """A `StepRunner` that sends every message to every rank."""

    def __init__(self, pipes, folder, config):
        self.pipes = pipes
        self.send(folder, config)
        (self.capacity, self.parameter_bytes), *_ = map(receive, pipes)

    def send(self, *message):
        for pipe in self.pipes:
            pipe.send(message)

    def forward(self, step):
        self.send("forward", step)

    def sample(self, sample):
        self.send("sample", sample)

    def collect(self):
        self.send("collect")
        first, *others = map(receive, self.pipes)
        assert all(other.tokens.tolist() == first.tokens.tolist() for other in others)
        return first


@contextmanager
def processes(size, rendezvous):
    """Yields a function like `driving.load`, as a context manager."""
    context = multiprocessing.get_context("spawn")
    pipes, theirs = zip(*(context.Pipe() for _ in range(size)), strict=True)
    ranks = [
        context.Process(target=serve, args=(pipe, rank, size, rendezvous), daemon=True)
        for rank, pipe in enumerate(theirs)
    ]
    for rank, pipe in zip(ranks, theirs, strict=True):
        rank.start()
        pipe.close()

    @contextmanager
    def load(folder, settings=None, **options):
        config = resolve(BackendOptions(device="cpu", **options), {})
        config = replace(config, draft_schedule=(True,), **settings or {})
        remote = RemoteRanks(pipes, folder, config)
        try:
            yield Engine(remote, config)
        finally:
            remote.send()

    try:
        yield load
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
