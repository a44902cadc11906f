"""Shows how far a slow part of start-up has come."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")
_LOG_EVERY_SECONDS = 5.0
_log = logging.getLogger(__name__)


def track(items: Sequence[_Item], doing: str) -> Iterator[_Item]:
    """A bar on a terminal; elsewhere, a log line every few seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track as with_bar

        yield from with_bar(items, doing, console=Console(stderr=True), transient=True)
        return
    reported = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - reported > _LOG_EVERY_SECONDS:
            _log.info("%s: %d of %d", doing, done, len(items))
            reported = time.monotonic()
        yield item
