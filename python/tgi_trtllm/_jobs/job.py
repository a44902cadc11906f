"""Computes the rows that a job has no result for yet."""

import logging
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._jobs.files.row import Row
from tgi_trtllm._jobs.input import JobInput
from tgi_trtllm._jobs.replicas import MakeRunner, open_runner
from tgi_trtllm._jobs.settings import ModelSettings
from tgi_trtllm._offline.runner import TaskRunner, in_order
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._progress import Progress

logger = logging.getLogger(__name__)

_FAILURES_SHOWN = 5


class RowLabel(NamedTuple):
    """What is kept of a row while its task runs."""

    number: int
    place: str
    digest: bytes


class Job(Protocol):
    @property
    def make_runner(self) -> MakeRunner:
        """Is called in this process, or pickled and called in each replica."""

    @property
    def resumes(self) -> bool:
        """Whether an earlier attempt left results."""

    def task(self, number: int, row: Row) -> Any:
        """None if there is nothing to compute, as when this very row has a stored result.

        Is called once for each row, in order.
        """

    def tokens(self, outcome: Any) -> int:
        """For the rate that is shown."""

    def store(self, outcomes: list[tuple[RowLabel, Any]]) -> list[str]:
        """Takes outcomes in the rows' order, and says why any of them failed."""


def run_job(
    job: Job,
    rows: JobInput,
    model: ModelSettings,
    options: RuntimeOptions,
    replication: Replication,
) -> None:
    """Loads no model if no row needs it. Raises `EngineStopped` if the engines cannot go on."""
    work = (
        (RowLabel(number, row.place, row.digest), job.task(number, row))
        for number, row in enumerate(rows)
    )
    first = next((pair for pair in work if pair[1] is not None), None)
    done = first[0].number if first else rows.count
    if job.resumes and done:
        logger.info("Resuming after %d of %d rows", done, rows.count)
    if first is None:
        return
    with (
        open_runner(options, replication, partial(_load, job.make_runner, model)) as runner,
        closing(Progress(rows.count, "Rows", done=done)) as progress,
    ):
        _compute(job, chain([first], work), runner, progress)


def _load(make: MakeRunner, model: ModelSettings, options: RuntimeOptions) -> TaskRunner:
    """Files can change while a model loads, and a replica may load hours after the job began."""
    runner = make(options)
    try:
        model.require_unchanged(options)
    except BaseException:
        runner.close()
        raise
    return runner


def _compute(
    job: Job, work: Iterator[tuple[RowLabel, Any]], runner: TaskRunner, progress: Progress
) -> None:
    def missing() -> Iterator[tuple[RowLabel, Any]]:
        for label, task in work:
            if task is None:
                progress.advance()
            else:
                yield label, task

    def count(index: int, outcome: Any) -> None:
        progress.advance(tokens=job.tokens(outcome))

    failures = 0
    for outcomes in in_order(runner, missing(), count):
        for failure in job.store(outcomes):
            if (failures := failures + 1) <= _FAILURES_SHOWN:
                progress.warn(failure)
