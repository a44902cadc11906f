"""One copy of the model, and the threads that write what it computes."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from tgi_trtllm._capture.readers import StateReader
from tgi_trtllm._capture.result import Captured, Skipped
from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.sample import Sample
from tgi_trtllm._capture.stores import Store

_WRITERS = 4
_UNWRITTEN_BYTES = 2**30
"""Beyond this, the model waits for the store."""


def capture_rows(
    reader: StateReader, store: Store, rows: Iterable[TokenizedRow]
) -> Iterator[Captured | Skipped]:
    """One for each row, once it is written. A failed write raises."""
    refused: list[Skipped] = []
    writing: deque[tuple[Future[Captured], int]] = deque()
    unwritten = 0
    pool = ThreadPoolExecutor(_WRITERS, thread_name_prefix="capture")
    try:
        for sample in reader.read(_within_limits(reader, rows, refused)):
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
    reader: StateReader, rows: Iterable[TokenizedRow], refused: list[Skipped]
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
    sample.wait()
    store.put(sample)
    row = sample.row
    return Captured(row.number, len(row.ids), store.names(row.number))
