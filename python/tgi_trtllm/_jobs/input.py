"""A job's rows. They are read several times, and are the same every time or the job stops."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from itertools import zip_longest
from pathlib import Path
from tempfile import SpooledTemporaryFile

from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.files import jsonl
from tgi_trtllm._jobs.files.reading import read_rows
from tgi_trtllm._jobs.files.row import DIGEST_BYTES, Notify, ReadOptions, Row

logger = logging.getLogger(__name__)

_DIGESTS_IN_MEMORY_BYTES = 1 << 20
_NOTICES_SHOWN = 10


class JobInput:
    def __init__(
        self,
        source: Path | list[str],
        options: ReadOptions,
        inspect: Callable[[Row], None] = lambda row: None,
    ) -> None:
        """Reads a file, or lines of JSON, to the end: a broken one shows before a model loads."""
        self.source, self._options = source, options
        self.count = self._notices = 0
        self._digests = SpooledTemporaryFile(_DIGESTS_IN_MEMORY_BYTES)  # noqa: SIM115
        whole = hashlib.sha256()
        try:
            for row in self._read(self._notify):
                inspect(row)
                self._digests.write(row.digest)
                whole.update(row.digest)
                self.count += 1
            if self._notices > _NOTICES_SHOWN:
                logger.warning("%s: %d lines are skipped in all", self, self._notices)
            if not self.count:
                raise UserError(f"{self} has no rows.")
        except BaseException:
            self.close()
            raise
        self.digest = whole.hexdigest()

    def __str__(self) -> str:
        return str(self.source) if isinstance(self.source, Path) else "The input"

    def __iter__(self) -> Iterator[Row]:
        """One pass at a time. It raises in place of the first row that differs from before."""
        self._digests.seek(0)
        digests = iter(lambda: self._digests.read(DIGEST_BYTES), b"")
        try:
            for row, digest in zip_longest(self._read(lambda notice: None), digests):
                if row is None or row.digest != digest:
                    raise UserError(f"{row.place} differs." if row else "it ends early.")
                yield row
        except UserError as difference:
            raise UserError(
                f"{self} has changed since the job began: {difference} Finished rows are kept. "
                "Restore the file, and run again to resume."
            ) from None

    def close(self) -> None:
        self._digests.close()

    def _read(self, notify: Notify) -> Iterator[Row]:
        if isinstance(self.source, Path):
            return read_rows(self.source, self._options, notify)
        numbered = enumerate(self.source)
        return (jsonl.parse(text, f"row {number}", self._options) for number, text in numbered)

    def _notify(self, notice: str) -> None:
        self._notices += 1
        if self._notices <= _NOTICES_SHOWN:
            logger.warning("%s: %s", self, notice)
