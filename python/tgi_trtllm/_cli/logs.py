"""Where the commands' log lines go."""

import logging
import os
import sys

from tgi_trtllm._errors import UserError

logger = logging.getLogger("tgi_trtllm")


class _RouterLog(logging.Handler):
    """Writes through the router's logger, so that both languages share a format and a filter."""

    def __init__(self, json: bool) -> None:
        from tgi_trtllm import _native

        super().__init__()
        _native.init_logging(json, os.environ.get("LOG_LEVEL") or None)
        self.json = json
        self._log = _native.log

    def emit(self, record: logging.LogRecord) -> None:
        self._log(record.levelno, record.name, self.format(record))


class _SharedLogger(logging.Logger):
    """Passes over the handlers that libraries give their loggers, which print plain text."""

    def callHandlers(self, record: logging.LogRecord) -> None:
        logging.getLogger().callHandlers(record)


def to_terminal() -> None:
    logging.basicConfig(format="%(message)s")
    debug = os.environ.get("LOG_LEVEL", "").lower() in ("debug", "trace")
    logger.setLevel(logging.DEBUG if debug else logging.INFO)


def to_router(*, json: bool) -> None:
    logging.basicConfig(format="%(message)s", handlers=[_RouterLog(json)], force=True)
    logging.setLoggerClass(_SharedLogger)
    logging.captureWarnings(True)
    logger.setLevel(logging.DEBUG)
    if json:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def report(error: UserError) -> None:
    if any(isinstance(h, _RouterLog) and h.json for h in logging.getLogger().handlers):
        logger.error("%s", error)
    else:
        print(f"Error: {error}", file=sys.stderr, flush=True)
