"""Shares the rows out to Ray actors, each of which writes its own samples."""

from collections.abc import Iterable, Iterator
from functools import partial

from tgi_trtllm._capture.readers import open_reader
from tgi_trtllm._capture.result import SETTINGS, Captured, Skipped
from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.spec import Spec
from tgi_trtllm._capture.stores import open_store
from tgi_trtllm._capture.worker import capture_rows
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._jobs.replicas import open_runner
from tgi_trtllm._offline.runner import EngineStopped, in_order
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._runtime import plan


def capture_on_replicas(
    options: RuntimeOptions, spec: Spec, rows: Iterable[TokenizedRow], replication: Replication
) -> Iterator[Captured | Skipped]:
    try:
        with open_runner(options, replication, make=partial(_Replica, spec)) as runner:
            for run in in_order(runner, ((None, row) for row in rows)):
                yield from (outcome for _, outcome in run)
    except EngineStopped as error:
        raise UserError(f"{error}\nThe same command resumes the capture.") from error


class _Replica:
    """A `TaskRunner`. A row that is sent again, after a replica died, just replaces its sample."""

    capacity = 256

    def __init__(self, spec: Spec, options: RuntimeOptions) -> None:
        self._store = open_store(spec)
        if self._store.get_record(SETTINGS) is None:
            raise UserError(
                f"A replica cannot see {spec.output}. Use a folder that all nodes share."
            )
        self._reader = open_reader(plan(options), spec)
        self._tasks: list[tuple[int, TokenizedRow]] = []

    def submit(self, tasks: list[tuple[int, TokenizedRow]]) -> None:
        self._tasks += tasks

    def collect(self) -> list[tuple[int, Captured | Skipped]]:
        tasks, self._tasks = self._tasks, []
        keys = {row.number: key for key, row in tasks}
        outcomes = capture_rows(self._reader, self._store, (row for _, row in tasks))
        return [(keys[outcome.row], outcome) for outcome in outcomes]

    def close(self) -> None:
        self._reader.close()
        self._store.close()
