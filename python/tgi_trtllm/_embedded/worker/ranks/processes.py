"""The followers' processes, as the leader sees them: it starts, messages, watches and ends them."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from queue import SimpleQueue
from typing import Any, cast
from weakref import WeakKeyDictionary

from tgi_trtllm._errors import UserError

_START = f"""
import sys
sys.path[:] = sys.argv[4:]
from {__package__}.entry import main
main(*map(int, sys.argv[1:4]))
"""
"""The working folder may be a checkpoint with Python files of its own, so the path comes first."""
_CAUSE_SECONDS = 0.2
"""A rank's death makes the others fail too, and their reports may arrive before the news of it."""
_EXIT_SECONDS = 2

_started_by: "WeakKeyDictionary[threading.Thread, Followers]" = WeakKeyDictionary()


class RankFailed(UserError):
    pass


class Followers:
    """Ranks 1 and up. When one fails, all are ended. Any thread may call any method."""

    def __init__(self, count: int) -> None:
        self.ended: Future[str | None] = Future()
        """Done before the rest are ended. It says why a rank failed, or is None after `close`."""
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        self._answers: SimpleQueue[tuple[Any] | None] = SimpleQueue()
        self._sending, self._asking = threading.Lock(), threading.Lock()
        self._closing = False
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(count, started), name="followers", daemon=True
        )
        self._thread.start()
        started.result()
        _started_by[threading.current_thread()] = self

    def send(self, *message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:
            with self._sending:
                for connection in self._processes:
                    connection.send_bytes(data)
        except OSError:
            self.check(_EXIT_SECONDS)
            raise

    def ask(self, *message: Any, meanwhile: Callable[[], None] = lambda: None) -> list[Any]:
        """Waits for every follower's answer, even if `meanwhile` raises."""
        with self._asking:
            self.send(*message)
            try:
                meanwhile()
            finally:
                answers = [self._next_answer() for _ in self._processes]
        return answers

    def check(self, seconds: float = 0) -> None:
        """Raises if they have ended, or do so within this time."""
        if seconds:
            self._thread.join(seconds)
        if self.ended.done():
            raise RankFailed(self.ended.result() or "The other ranks have been stopped.")

    def close(self) -> None:
        """They hold nothing that needs saving, and one that hangs would not leave if asked."""
        self._closing = True
        self._kill()
        self._thread.join(_EXIT_SECONDS)

    def _next_answer(self) -> Any:
        if (answer := self._answers.get()) is not None:
            return answer[0]
        self._answers.put(None)
        return self.check()

    def _run(self, count: int, started: Future[None]) -> None:
        """The kernel kills a follower when the thread that started it ends, so this one does."""
        reason = "The other ranks could not be watched."
        try:
            for rank in range(1, 1 + count):
                self._spawn(rank)
            started.set_result(None)
            reason = self._watch()
        except OSError as error:
            started.set_exception(UserError(f"Cannot start a process for each rank: {error}."))
        finally:
            self.ended.set_result(None if self._closing else reason)
            self._answers.put(None)
            self._kill()
            for process in self._processes.values():
                process.wait()
            with self._sending:
                for connection in self._processes:
                    connection.close()

    def _spawn(self, rank: int) -> None:
        ours, theirs = Pipe()
        arguments = map(str, (rank, theirs.fileno(), os.getpid(), *sys.path))
        with theirs:
            self._processes[ours] = subprocess.Popen(
                [sys.executable, "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=2,  # A job's results may go to the standard output.
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TQDM_DISABLE": "1"},
            )

    def _watch(self) -> str:
        """Passes on answers until a rank fails, and says why it did."""
        connections, reported = list(self._processes), None
        while ready := wait(connections, _CAUSE_SECONDS if reported else None):
            connection = cast(Connection, ready[0])
            rank = 1 + connections.index(connection)
            try:
                failed, content = connection.recv()
            except (EOFError, OSError):
                return f"Rank {rank} {_how_it_ended(self._processes[connection])}."
            if failed:
                reported = reported or f"Rank {rank} failed: {content}"
            else:
                self._answers.put((content,))
        return str(reported)

    def _kill(self) -> None:
        for process in self._processes.values():
            process.kill()


def end_followers_of(thread: threading.Thread) -> None:
    """For a leader that does not return, as it may be waiting for one that hangs."""
    if followers := _started_by.get(thread):
        followers.close()


def _how_it_ended(process: subprocess.Popen[bytes]) -> str:
    with suppress(subprocess.TimeoutExpired):
        if (status := process.wait(_EXIT_SECONDS)) >= 0:
            return f"exited with status {status}"
        hint = ", which the kernel sends when memory runs out" * (-status == signal.SIGKILL)
        return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
    return "has ended"
