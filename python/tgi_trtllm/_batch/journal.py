"""The answers so far, which is all that resuming needs.

A header line with the version and the settings, then a line for each row in the input's order: `+`
if it is done or `-` if it failed, the row's digest in hex, a space, and its answer as JSON. The
file only grows, so a kill can spoil nothing but its last line. Version 1 had no digests.
"""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from io import BufferedRandom
from itertools import islice
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.settings import Settings, difference

VERSION = 2
_SYNC_SECONDS = 5
_AFRESH = "pass --overwrite to start afresh"

Version1 = Callable[[], tuple[Settings, Iterable[bytes]]]
"""Gives the job's settings as version 1 stored them, and the digests of its rows."""


@dataclass
class Counts:
    done: int = 0
    failed: int = 0

    @property
    def rows(self) -> int:
        return self.done + self.failed

    def add(self, done: bool) -> None:
        self.done += done
        self.failed += not done


class Journal:
    def __init__(
        self, path: Path, settings: Settings, *, afresh: bool, version_1: Version1 | None = None
    ) -> None:
        """Refuses a file whose answers were made under other settings, unless `afresh`."""
        self.path = path
        self.counts = Counts()
        """Of the rows that were recalled or appended."""
        self._header = json.dumps({"version": VERSION, "settings": settings}).encode() + b"\n"
        self._synced = time.monotonic()
        self._file = _open_locked(path)
        try:
            self._file.seek(0)
            stored = self._file.readline()
            self.resumes = not afresh and bool(self._file.peek(1))
            if self.resumes:
                self._accept(stored, settings, version_1)
            else:
                self._file.truncate(0)
                self._file.seek(0)
                self._file.write(self._header)
                self._file.flush()
        except BaseException:
            self._file.close()
            raise
        self._recalling = self.resumes
        self._start = self._file.tell()

    def recall(self, digest: bytes) -> bool:
        """Whether the next stored answer is that row's. If not, it and all after it are dropped."""
        if not self._recalling:
            return False
        line = self._file.readline()
        stored, _, answer = line[1:].partition(b" ")
        if line[:1] in (b"+", b"-") and stored == digest.hex().encode() and _is_whole(answer):
            self.counts.add(line.startswith(b"+"))
            return True
        self._recalling = False
        self._file.truncate(self._file.tell() - len(line))
        self._file.seek(0, os.SEEK_END)
        return False

    def append(self, answers: Iterable[tuple[bytes, bool, str]]) -> None:
        """Each is a row's digest, whether it is done, and JSON on one line."""
        for digest, done, answer in answers:
            self._file.write(f"{'+' if done else '-'}{digest.hex()} {answer}\n".encode())
            self.counts.add(done)
        self._file.flush()
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def answers(self) -> Iterator[dict[str, Any]]:
        self._file.seek(self._start)
        lines = islice(self._file, self.counts.rows)
        return (json.loads(line.partition(b" ")[2]) for line in lines)

    def close(self) -> None:
        with self._file:
            if os.fstat(self._file.fileno()).st_size <= self._start:
                self.path.unlink(missing_ok=True)

    def _accept(self, header: bytes, settings: Settings, version_1: Version1 | None) -> None:
        try:
            before = json.loads(header)
            version, stored = before["version"], dict(before.get("settings", {}))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise UserError(f"{self.path} is not a progress file. Move it, or {_AFRESH}.") from None
        digests = None
        if version == 1 and version_1:
            settings, digests = version_1()
        elif version != VERSION:
            raise UserError(
                f"{self.path} has format {version}, and this release reads 1 to {VERSION}. "
                f"Finish with the release that wrote it, or {_AFRESH}."
            )
        if differs := difference(stored, settings):
            raise UserError(
                f"{self.path} holds an unfinished job that {differs}. Go back to what it had, or "
                f"{_AFRESH}."
            )
        if digests is not None:
            self._upgrade(digests)

    def _upgrade(self, digests: Iterable[bytes]) -> None:
        """The old file stays until the new one is whole."""
        partial = self.path.with_name(self.path.name + ".partial")
        with ExitStack() as undo:
            new = undo.enter_context(_open_locked(partial))
            undo.callback(partial.unlink)
            new.truncate(0)
            new.write(self._header)
            for line, digest in zip(self._file, digests, strict=False):
                new.write(line[:1] + digest.hex().encode() + b" " + line[1:])
            new.flush()
            os.fsync(new.fileno())
            partial.replace(self.path)
            undo.pop_all()
        self._file.close()
        self._file = new
        new.seek(len(self._header))


def _open_locked(path: Path) -> BufferedRandom:
    while True:
        file = path.open("a+b")
        try:
            # Unlike flock's, this lock is not inherited by processes that may outlive a kill.
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            file.close()
            raise UserError(f"Another job is writing {path}. Stop it, or wait.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        # The last holder may have removed or replaced the file between the opening and the lock.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()


def _is_whole(answer: bytes) -> bool:
    try:
        return answer.endswith(b"\n") and isinstance(json.loads(answer), dict)
    except (ValueError, RecursionError):
        return False
