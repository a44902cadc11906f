"""The named pipes between the supervisor, the leader and the other ranks.

Each carries one line: the leader's process id to the supervisor, or the Executor's configuration to
a follower, so that all ranks have the same. It then stays open, and a thread that sleeps on it
learns at once that the process at the other end has died.
"""

import contextlib
import json
import os
import select
import signal
import threading
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError

FOLDER_VARIABLE = "TGI_TRTLLM_RANKS_FOLDER"
_TO_SUPERVISOR = "supervisor"


class Leader:
    """The leader as the supervisor sees it. Making one lays the pipes."""

    def __init__(self, folder: Path, world_size: int) -> None:
        for name in (_TO_SUPERVISOR, *range(1, world_size)):
            os.mkfifo(folder / str(name))
        self._pipe = os.open(folder / _TO_SUPERVISOR, os.O_RDONLY | os.O_NONBLOCK)
        self._pid = 0

    def pid(self) -> int:
        """0 until the leader has reported."""
        if not self._pid:
            with contextlib.suppress(BlockingIOError):
                self._pid = int(os.read(self._pipe, 64) or 0)
        return self._pid


def is_leader() -> bool:
    return FOLDER_VARIABLE in os.environ


def shared_folder() -> str:
    """One that every rank can reach, and that the supervisor removes. Empty without one."""
    return os.environ.get(FOLDER_VARIABLE, "")


def report_to_supervisor(world_size: int) -> None:
    """If the supervisor is then killed, the leader stops as if it had been told to."""
    # Before a signal can come, so that the followers notice a leader that stops while starting.
    for rank in range(1, world_size):
        _outlet(str(rank))
    pipe = _send(_TO_SUPERVISOR, os.getpid())
    _when_closed(pipe, partial(os.kill, os.getpid(), signal.SIGTERM))


def start_followers(world_size: int, config: dict[str, Any]) -> list[int]:
    """Returns the pipes of ranks 1 and up."""
    if world_size > 1 and not is_leader():
        raise UserError(
            f"This engine runs as {world_size} MPI ranks, which only `tgi-trtllm serve` can start. "
            "Serve it and use a client, or build an engine for one GPU."
        )
    return [_send(str(rank), config) for rank in range(1, world_size)]


def watch_followers(pipes: list[int], on_death: Callable[[str], None]) -> None:
    for rank, pipe in enumerate(pipes, start=1):
        _when_closed(pipe, partial(on_death, f"rank {rank} died"))


def await_config(rank: int) -> dict[str, Any]:
    """For a follower, which from then on ends when the leader does."""
    pipe = os.open(_path(str(rank)), os.O_RDONLY)
    with os.fdopen(pipe, closefd=False) as lines:
        line = lines.readline()
    # With 0, because the leader's status is the one that tells what happened.
    leave = partial(os._exit, 0)
    if not line.endswith("\n"):
        leave()
    _when_closed(pipe, leave)
    config: dict[str, Any] = json.loads(line)
    return config


def _path(name: str) -> Path:
    return Path(os.environ[FOLDER_VARIABLE], name)


@cache
def _outlet(name: str) -> int:
    """Waits for the reader. It is closed only by the end of this process."""
    return os.open(_path(name), os.O_WRONLY)


def _send(name: str, message: object) -> int:
    pipe = _outlet(name)
    with os.fdopen(pipe, "w", closefd=False) as lines:
        lines.write(json.dumps(message) + "\n")
    return pipe


def _when_closed(pipe: int, action: Callable[[], object]) -> None:
    def wait() -> None:
        sleeper = select.poll()
        sleeper.register(pipe, select.POLLERR | select.POLLHUP)
        sleeper.poll()
        action()

    threading.Thread(target=wait, name="rank-watcher", daemon=True).start()
