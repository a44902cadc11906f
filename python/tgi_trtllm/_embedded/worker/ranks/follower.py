"""A rank that does what the leader's messages say. Between them it sleeps on its connection."""

import threading
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from tgi_trtllm._contract import Adapter
from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.step import SampleInput, StepInput
from tgi_trtllm._embedded.worker.loading import load_worker
from tgi_trtllm._embedded.worker.memory import explaining_out_of_memory
from tgi_trtllm._embedded.worker.ranks.group import join
from tgi_trtllm._embedded.worker.worker import Worker
from tgi_trtllm._errors import UserError


class Follower:
    """A message is the name of one of the public methods, and its arguments."""

    def __init__(self, rank: int, connection: Connection) -> None:
        self._rank = rank
        self._connection, self._sending = connection, threading.Lock()
        self._parallel: Parallel
        self._worker: Worker

    def run(self) -> None:
        try:
            while message := self._receive():
                name, *arguments = message
                getattr(self, name)(*arguments)
        except Exception as error:
            self._answer(_describe(error), failed=True)
        # Leaving now would break the others' collectives, and hide the cause behind theirs.
        while self._receive():
            pass

    def greet(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self._answer(None)

    def join(self, config: EngineConfig, meeting_place: Path) -> None:
        self._parallel = join(self._rank, config, meeting_place)

    def load(self, folder: Path, config: EngineConfig) -> None:
        config = replace(config, device=self._parallel.device)
        with explaining_out_of_memory(folder, config):
            self._worker = load_worker(folder, config, self._parallel)

    def forward(self, step: StepInput, finished_transfer: int) -> None:
        self._worker.catch_up_with_transfer(finished_transfer)
        self._worker.forward(step)

    def sample(self, skipped: list[int]) -> None:
        self._worker.sample(SampleInput(skipped))

    def load_adapter(self, adapter: Adapter) -> None:
        """Steps go on meanwhile. The answer is why it was refused, or None."""

        def load() -> None:
            try:
                self._worker.load_adapter(adapter)
            except Exception as error:
                self._answer(_describe(error))
            else:
                self._answer(None)

        threading.Thread(target=load, daemon=True).start()

    def drop_adapter(self, id: int) -> None:
        self._worker.drop_adapter(id)

    def _receive(self) -> Any:
        with suppress(EOFError, OSError):
            return self._connection.recv()
        return None

    def _answer(self, content: object, *, failed: bool = False) -> None:
        with self._sending, suppress(OSError):
            self._connection.send((failed, content))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
