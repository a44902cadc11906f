"""Keeps on disk what only a slow import could work out."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tgi_trtllm._scratch import cache_folder

logger = logging.getLogger(__name__)


def memo_path(kind: str, inputs: Iterable[bytes]) -> Path:
    return cache_folder(kind) / f"{hashlib.sha256(b''.join(inputs)).hexdigest()}.json"


def memoized(path: Path, compute: Callable[[], Any]) -> Any:
    """`compute()`, which must fit JSON. A cache that cannot be read or written only costs time."""
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    result = compute()
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps(result))
        partial.replace(path)
    except OSError as error:
        logger.warning("Cannot write the cache in %s: %s", path.parent, error.strerror)
    return result
