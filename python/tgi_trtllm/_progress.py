"""A progress bar for terminals and notebooks, and an occasional line for log files."""

import sys
import time

_LOG_SECONDS = 30


def is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class Progress:
    def __init__(self, total: int, unit: str, *, done: int = 0, shown: bool = True) -> None:
        self._bar = None
        self._tokens = 0
        self._started = time.monotonic()
        if shown:
            from tqdm import tqdm

            interval = 0.2 if is_watched() else _LOG_SECONDS
            self._bar = tqdm(
                total=total,
                initial=done,
                unit=unit,
                miniters=1,
                mininterval=interval,
                smoothing=0,
                dynamic_ncols=True,
            )

    def advance(self, tokens: int) -> None:
        self._tokens += tokens
        if self._bar is not None:
            rate = self._tokens / max(time.monotonic() - self._started, 1e-9)
            self._bar.set_postfix_str(f"{rate:,.0f} tokens/s", refresh=False)
            self._bar.update()

    def say(self, line: str) -> None:
        if self._bar is not None:
            self._bar.write(line, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
