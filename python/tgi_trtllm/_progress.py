"""Shows how far slow work has come: a bar in a terminal or a notebook, and log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")

logger = logging.getLogger(__name__)

_FIRST_LOG_SECONDS = 5
_LONGEST_LOG_SECONDS = 60


def is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


def track(items: Collection[T], description: str) -> Iterator[T]:
    """Yields the items. Work that ends within seconds leaves no trace."""
    with closing(Progress(len(items), description, transient=True)) as progress:
        for item in items:
            yield item
            progress.advance()


class Progress:
    def __init__(
        self,
        total: int,
        description: str,
        *,
        done: int = 0,
        bar: bool | None = None,
        transient: bool = False,
    ) -> None:
        """`bar` overrides the choice between a bar and log lines.

        Unless `transient`, the last state stays on the screen or goes to the log.
        """
        self.done = done
        self._total, self._description, self._transient = total, description, transient
        self._tokens = 0
        self._started = self._logged = time.monotonic()
        self._log_seconds = _FIRST_LOG_SECONDS
        self._bar = None
        if is_watched() if bar is None else bar:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=description,
                total=total,
                initial=done,
                leave=not transient,
                miniters=1,
                mininterval=0.2 if is_watched() else _LONGEST_LOG_SECONDS / 2,
                smoothing=0,
                dynamic_ncols=True,
            )

    def advance(self, count: int = 1, *, tokens: int = 0) -> None:
        self.done += count
        self._tokens += tokens
        if self._bar is not None:
            self._bar.set_postfix_str(self._rate(), refresh=False)
            self._bar.update(count)
        elif time.monotonic() - self._logged > self._log_seconds:
            self._log()

    def warn(self, line: str) -> None:
        """Writes a line without tearing the bar."""
        if self._bar is None:
            logger.warning("%s", line)
        else:
            self._bar.write(line, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif not self._transient:
            self._log()

    def _rate(self) -> str:
        seconds = max(time.monotonic() - self._started, 1e-9)
        return f"{self._tokens / seconds:,.0f} tokens/s" if self._tokens else ""

    def _log(self) -> None:
        """The pause doubles, so that a job of hours does not flood its log."""
        rate = self._rate()
        logger.info("%s: %d/%d%s", self._description, self.done, self._total, rate and f", {rate}")
        self._logged = time.monotonic()
        self._log_seconds = min(2 * self._log_seconds, _LONGEST_LOG_SECONDS)
