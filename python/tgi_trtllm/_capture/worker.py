"""One copy of the model, and the threads that write what it computes."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

from tgi_trtllm._capture.readers import StateReader, open_reader
from tgi_trtllm._capture.result import SETTINGS, Captured, Skipped
from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.sample import Sample
from tgi_trtllm._capture.spec import Spec
from tgi_trtllm._capture.stores import Store, open_store
from tgi_trtllm._errors import UserError
from tgi_trtllm._offline.runner import PATIENCE_SECONDS
from tgi_trtllm._options import RuntimeOptions

_WRITERS = 4
_UNWRITTEN_BYTES = 2**30
"""Beyond this, the model waits for the store."""

Outcome = Captured | Skipped


class CaptureRunner:
    """A `TaskRunner`. A row that is sent again, after a replica died, just replaces its sample."""

    capacity = 256

    def __init__(self, spec: Spec, store: Store | None, options: RuntimeOptions) -> None:
        """A replica is given no store, and opens its own."""
        with ExitStack() as stack:
            self._store = store or stack.enter_context(closing(open_store(spec)))
            if self._store.get_record(SETTINGS) is None:
                raise UserError(
                    f"A replica cannot see {spec.output}. Use a folder that all nodes share."
                )
            self._reader = stack.enter_context(closing(open_reader(options, spec)))
            self._resources = stack.pop_all()
        self._waiting: deque[TokenizedRow] = deque()
        self._keys: dict[int, int] = {}
        self._outcomes = self._capture()

    def submit(self, tasks: list[tuple[int, TokenizedRow]]) -> None:
        self._keys.update((row.number, key) for key, row in tasks)
        self._waiting.extend(row for _, row in tasks)

    def collect(self) -> list[tuple[int, Outcome]]:
        """Returns for more rows well before the last is taken, so that the model stays busy."""
        found: list[tuple[int, Outcome]] = []
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self._keys and len(found) < self.capacity // 8 and time.monotonic() < deadline:
            outcome = next(self._outcomes)
            found.append((self._keys.pop(outcome.row), outcome))
        return found

    def close(self) -> None:
        with self._resources:
            self._outcomes.close()

    def _capture(self) -> Generator[Outcome, None, None]:
        while True:
            yield from capture_rows(self._reader, self._store, self._take_waiting())

    def _take_waiting(self) -> Iterator[TokenizedRow]:
        while self._waiting:
            yield self._waiting.popleft()


def capture_rows(
    reader: StateReader, store: Store, rows: Iterable[TokenizedRow]
) -> Iterator[Outcome]:
    """One for each row, once it is written. A failed write raises."""
    refused: deque[Skipped] = deque()
    writing: deque[tuple[Future[Captured], int]] = deque()
    unwritten = 0
    pool = ThreadPoolExecutor(_WRITERS, thread_name_prefix="capture")
    try:
        for sample in reader.read(_within_limits(reader, rows, refused)):
            while refused:
                yield refused.popleft()
            if isinstance(sample, Skipped):
                yield sample
                continue
            writing.append((pool.submit(_write, store, sample), sample.states.nbytes))
            unwritten += sample.states.nbytes
            while writing and (writing[0][0].done() or unwritten > _UNWRITTEN_BYTES):
                future, size = writing.popleft()
                unwritten -= size
                yield future.result()
        for future, _ in writing:
            yield future.result()
        yield from refused
    finally:
        pool.shutdown(cancel_futures=True)


def _within_limits(
    reader: StateReader, rows: Iterable[TokenizedRow], refused: deque[Skipped]
) -> Iterator[TokenizedRow]:
    for row in rows:
        if len(row.ids) > reader.max_tokens:
            reason = f"it has {len(row.ids)} tokens, and the limit is {reader.max_tokens}"
        elif (largest := row.ids.max()) >= reader.vocab_size:
            reason = f"it has token {largest}, and the model has only {reader.vocab_size}"
        else:
            yield row
            continue
        refused.append(Skipped(row.number, reason))


def _write(store: Store, sample: Sample) -> Captured:
    store.put(sample)
    row = sample.row
    return Captured(row.number, len(row.ids), store.names(row.number))
