"""The answers so far, which is all that resuming needs.

A header line, then a line for each row in the input's order: `+` if it is done or `-` if it failed,
and its answer as JSON. The file only grows, so a kill can spoil nothing but its last line.
"""

import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tgi_trtllm._errors import UserError

VERSION = 1
_SYNC_SECONDS = 5
_AFRESH = "pass --overwrite to start afresh"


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
    def __init__(self, path: Path, settings: Mapping[str, Any], *, afresh: bool) -> None:
        """Rows that were answered under other `settings` are never mixed with new ones."""
        self.path = path
        self.counts = Counts()
        self._synced = time.monotonic()
        self._file = path.open("a+b")
        try:
            self._lock()
            header = {"version": VERSION, "settings": settings}
            self._recover(json.dumps(header, default=str).encode() + b"\n", afresh)
        except BaseException:
            self._file.close()
            raise

    def append(self, answers: list[tuple[bool, str]]) -> None:
        for done, answer in answers:
            self._file.write(f"{'+' if done else '-'}{answer}\n".encode())
            self.counts.add(done)
        self._file.flush()
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def answers(self) -> Iterator[dict[str, Any]]:
        self._file.seek(0)
        self._file.readline()
        return (json.loads(line[1:]) for line in self._file)

    def close(self) -> None:
        if not self.counts.rows:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _lock(self) -> None:
        try:
            # Unlike flock's, this lock is not inherited by processes that may outlive a kill.
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"Another job is writing {self.path}. Stop it, or wait.") from None
        except OSError:
            pass  # Some network file systems have no locks.

    def _recover(self, header: bytes, afresh: bool) -> None:
        self._file.seek(0)
        stored = self._file.readline()
        size = len(stored)
        if not afresh and self._file.peek(1):
            self._require_same(stored, header)
            for line in self._file:
                if not _is_whole(line):
                    break
                size += len(line)
                self.counts.add(line.startswith(b"+"))
        self._file.truncate(size if self.counts.rows else 0)
        self._file.seek(0, os.SEEK_END)
        if not self.counts.rows:
            self._file.write(header)
            self._file.flush()

    def _require_same(self, stored: bytes, header: bytes) -> None:
        try:
            before = json.loads(stored)
            version = before["version"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self.path} is not a progress file. Move it, or {_AFRESH}.") from None
        if version != VERSION:
            raise UserError(
                f"{self.path} has format {version}, and this release reads {VERSION}. "
                f"Finish with the release that wrote it, or {_AFRESH}."
            )
        now = json.loads(header)["settings"]
        changed = [name for name in now if before.get("settings", {}).get(name) != now[name]]
        if changed:
            raise UserError(
                f"{self.path} holds an unfinished job that differs in {', '.join(changed)}. "
                f"Go back to what it had, or {_AFRESH}."
            )


def _is_whole(line: bytes) -> bool:
    if not (line.endswith(b"\n") and line.startswith((b"+", b"-"))):
        return False
    try:
        json.loads(line[1:])
    except ValueError:
        return False
    return True
