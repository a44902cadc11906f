"""A file for each sample."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tgi_trtllm._capture.formats import file_name, is_sample_of, write_sample
from tgi_trtllm._capture.result import DATA_SET, RESULT, SETTINGS
from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.sample import Sample
from tgi_trtllm._capture.spec import Spec
from tgi_trtllm._errors import UserError

_PARTIAL = ".capture-{}.partial"


class Folder:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._path = Path(spec.output)

    @contextmanager
    def claim(self) -> Iterator[None]:
        path = self._path
        with ExitStack() as stack:
            try:
                path.mkdir(parents=True, exist_ok=True)
                stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
                _lock(descriptor, path)
                for leftover in path.glob(_PARTIAL.format("*")):
                    leftover.unlink()
                foreign = not (path / SETTINGS).exists() and bool(self._entries())
            except OSError as error:
                raise UserError(f"Cannot use {path} as --output: {error.strerror}.") from error
            if foreign:
                raise UserError(f"{path} holds files that are not a capture. Use an empty folder.")
            yield

    def clear_if_sampleless(self) -> bool:
        records = (*DATA_SET, RESULT, SETTINGS)
        if not self._entries().issubset(records):
            return False
        try:
            for name in records:
                (self._path / name).unlink(missing_ok=True)
        except OSError as error:
            raise UserError(f"Cannot use {self._path} as --output: {error.strerror}.") from error
        return True

    def _entries(self) -> set[str]:
        """The root of a mounted volume has lost+found, and counts as empty all the same."""
        return {path.name for path in self._path.iterdir()} - {"lost+found"}

    def names(self, row: int) -> tuple[str, ...]:
        return (file_name(self._spec, row),)

    def holds(self, row: TokenizedRow) -> bool:
        path = self._path / file_name(self._spec, row.number)
        return path.is_file() and is_sample_of(self._spec, row, path)

    def discard(self, row: int) -> None:
        path = self._path / file_name(self._spec, row)
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(f"Cannot replace {path}: {error.strerror}.") from error

    def put(self, sample: Sample) -> None:
        with self.writing(file_name(self._spec, sample.row.number)) as file:
            write_sample(self._spec, sample, file)

    def get_record(self, name: str) -> bytes | None:
        path = self._path / name
        return path.read_bytes() if path.is_file() else None

    def put_record(self, name: str, content: bytes) -> None:
        with self.writing(name) as file:
            file.write(content)

    def record_name(self, name: str) -> str:
        return name

    def close(self) -> None:
        pass

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """The file gets its name only when all of it is on the disk."""
        path, partial = self._path / name, self._path / _PARTIAL.format(uuid.uuid4().hex)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            path.parent.mkdir(exist_ok=True)
            partial.replace(path)
        except (OSError, RuntimeError) as error:  # `torch.save` turns the first into the second.
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise UserError(
                f"Cannot write {path}: {getattr(cause, 'strerror', None) or cause}. Mend that and "
                "run the same command again; it resumes."
            ) from error
        finally:
            with suppress(OSError):
                partial.unlink()


def _lock(descriptor: int, path: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(
            f"Another capture is writing to {path}. Wait for it; --replicas shares one job out."
        ) from None
    except OSError:
        pass  # Network file systems may not lock a folder.
