"""Where engines are cached, and scratch space that one process holds at a time."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tgi_trtllm._errors import UserError

logger = logging.getLogger(__name__)


def cache_folder(kind: str) -> Path:
    """Beside the Hub's cache, so that one volume keeps both. `v1` is the layout's version."""
    from huggingface_hub.constants import HF_HOME

    return Path(os.environ.get("TGI_TRTLLM_CACHE") or Path(HF_HOME, "tgi-trtllm"), "v1", kind)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextmanager
def exclusive_scratch(folder: Path) -> Iterator[Path]:
    """Waits for whoever holds `folder`, gives an empty directory in it, and removes both after.

    The kernel frees the lock of a process that is killed, and the next holder clears up for it.
    """
    work = folder / "work"
    try:
        lock = _lock(folder / "lock")
    except OSError as error:
        raise UserError(
            f"Cannot write in {folder.parent}: {error.strerror}. Choose a writable place "
            "(--output for a build, TGI_TRTLLM_CACHE for the cache)."
        ) from None
    with lock:
        try:
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir()
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)
            (folder / "lock").unlink(missing_ok=True)
            with suppress(OSError):  # The next holder may have moved in.
                folder.rmdir()


def _lock(path: Path) -> BinaryIO:
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A holder deletes the file as it leaves, and a lock on a deleted file excludes nobody.
        with suppress(FileNotFoundError):
            file = path.open("ab")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info("Waiting for another process that is working in %s", path.parent)
                fcntl.flock(file, fcntl.LOCK_EX)
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
            file.close()
