"""Rank 0. It passes each of the engine's messages to the followers, then to its own worker."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any, cast

import torch

from tgi_trtllm._contract import Adapter
from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.step import SampleInput, StepInput, StepOutput, StepRunner
from tgi_trtllm._embedded.worker.loading import check_split, load_worker
from tgi_trtllm._embedded.worker.ranks.group import abort, join
from tgi_trtllm._embedded.worker.ranks.processes import Followers
from tgi_trtllm._errors import UserError

OnFailure = Callable[[str], None]
"""Takes why a rank failed. Another thread calls it, since the engine's may be idle or waiting."""
_CAUSE_SECONDS = 1
_ABORT_SECONDS = 2


def start_worker(
    folder: Path, config: EngineConfig, on_failure: OnFailure = lambda _: None
) -> StepRunner:
    if config.ranks == 1:
        return load_worker(folder, config)
    check_split(folder, config)
    ranks = Ranks(config, on_failure)
    try:
        return Leader(ranks, folder, config)
    except BaseException:
        ranks.close()
        raise


class Ranks:
    """The followers' processes, and the group that they form with this one."""

    parallel: Parallel

    def __init__(self, config: EngineConfig, on_failure: OnFailure = lambda _: None) -> None:
        self._on_failure = on_failure
        self._aborting = Thread(target=lambda: abort(self.parallel), daemon=True)
        self.followers = followers = Followers(config.ranks - 1)
        with ExitStack() as undo:
            undo.callback(followers.close)
            threads = torch.get_num_threads()
            if "OMP_NUM_THREADS" not in os.environ:
                undo.callback(torch.set_num_threads, threads)
                torch.set_num_threads(threads := max(threads // config.ranks, 1))
            # The rendezvous would not notice a follower that dies while it imports PyTorch.
            followers.ask("greet", threads)
            with TemporaryDirectory(prefix="tgi-trtllm-ranks-") as folder, self.explaining():
                self.parallel = self._join(config, Path(folder))
            followers.ended.add_done_callback(self._end)
            self._undo = undo.pop_all()

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Around collectives, whose own errors say only that a connection broke."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            self.followers.check(_CAUSE_SECONDS)
            raise

    def close(self) -> None:
        self._undo.close()
        if self._aborting.is_alive():
            self._aborting.join(_ABORT_SECONDS)

    def _join(self, config: EngineConfig, meeting_place: Path) -> Parallel:
        """On a thread of its own, since NCCL would wait for ever for a rank that has failed."""
        joined: Future[Any] = Future()

        def meet() -> None:
            try:
                joined.set_result(join(0, config, meeting_place))
            except Exception as error:
                joined.set_exception(error)

        self.followers.send("join", config, meeting_place)
        Thread(target=meet, daemon=True).start()
        wait([joined, self.followers.ended], return_when=FIRST_COMPLETED)
        self.followers.check()
        return cast(Parallel, joined.result())

    def _end(self, ended: Future[str | None]) -> None:
        if reason := ended.result():
            self._on_failure(reason)
        self._aborting.start()


class Leader:
    """A `StepRunner` for several ranks. No step waits for a message from a follower."""

    def __init__(self, ranks: Ranks, folder: Path, config: EngineConfig) -> None:
        self._ranks, self._followers = ranks, ranks.followers
        self._followers.send("load", folder, config)
        with ranks.explaining():
            self.worker = load_worker(folder, config, ranks.parallel)
        self.capacity = self.worker.capacity
        self._finished_transfer = 0

    def forward(self, step: StepInput) -> None:
        self._followers.send("forward", _without_pixels(step), self._finished_transfer)
        with self._ranks.explaining():
            self.worker.forward(step)

    def sample(self, sample: SampleInput) -> None:
        self._followers.send("sample", sample.skipped)
        with self._ranks.explaining():
            self.worker.sample(sample)

    def collect(self) -> StepOutput:
        output = self.worker.collect()
        self._followers.check()  # An aborted collective lets the step end, with wrong tokens.
        return output

    def finished_transfer(self) -> int:
        """A follower's copy may be later. Its stream then waits for it before the next step."""
        self._finished_transfer = self.worker.finished_transfer()
        return self._finished_transfer

    def load_adapter(self, adapter: Adapter) -> None:
        def load() -> None:
            self.worker.load_adapter(adapter)

        with ExitStack() as undo:
            undo.callback(self.drop_adapter, adapter.id)
            answers = self._followers.ask("load_adapter", adapter, meanwhile=load)
            if refusal := next(filter(None, answers), None):
                raise UserError(refusal)
            undo.pop_all()

    def drop_adapter(self, id: int) -> None:
        self._followers.send("drop_adapter", id)
        self.worker.drop_adapter(id)

    def close(self) -> None:
        self._followers.close()
        self.worker.close()
        self._ranks.close()


def _without_pixels(step: StepInput) -> StepInput:
    if not (step.has_images or step.tower_slice):
        return step
    chunks = [
        chunk._replace(images=[part._replace(inputs={}) for part in chunk.images])
        for chunk in step.chunks
    ]
    return replace(step, chunks=chunks, tower_slice=None)
