"""One job, from the input file to the output file."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tgi_trtllm._backends.select import possible_backends
from tgi_trtllm._batch.journal import Counts, Journal
from tgi_trtllm._batch.layouts import ColumnLayout, OpenAiLayout
from tgi_trtllm._batch.retries import RetryingRunner
from tgi_trtllm._batch.survey import InputSummary, digest_of, survey
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._jobs.files import csv, jsonl
from tgi_trtllm._jobs.files.reading import FORMATS, format_of, read_rows
from tgi_trtllm._jobs.replicas import open_runner
from tgi_trtllm._offline.runner import EngineStopped, TaskRunner, in_order
from tgi_trtllm._options import RuntimeOptions, flag_name
from tgi_trtllm._progress import Progress

logger = logging.getLogger(__name__)

Layout = OpenAiLayout | ColumnLayout

_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Job:
    source: Path
    target: Path
    defaults: dict[str, Any]
    """Sampling parameters for rows that leave them out."""
    chat: bool
    encoding: str | None
    overwrite: bool

    @property
    def journal(self) -> Path:
        return self.target.with_name(self.target.name + ".progress")


def run(job: Job, options: RuntimeOptions, replication: Replication) -> Counts:
    _check_target(job)
    found = survey(job.source, job.encoding)
    layout = _layout(job, found)
    try:
        job.target.parent.mkdir(parents=True, exist_ok=True)
        settings = _settings(job, found, options)
        with closing(Journal(job.journal, settings, afresh=job.overwrite)) as journal:
            if journal.counts.rows:
                logger.info("Resuming after %d of %d rows", journal.counts.rows, found.rows)
            if journal.counts.rows < found.rows:
                with open_runner(options, replication, RetryingRunner) as runner:
                    _answer(job, found, layout, journal, runner)
            if digest_of(job.source) != found.digest:
                raise UserError(f"{job.source} has changed meanwhile. Restore it and run again.")
            _write(job, found, layout, journal)
            job.journal.unlink()
            return journal.counts
    except (EngineStopped, OSError) as error:
        if not job.journal.exists():
            raise UserError(f"{job.target} was not written: {error}") from None
        again = "the command without --overwrite" if job.overwrite else "the same command"
        raise UserError(f"{error}. Finished rows are kept, and {again} resumes.") from None


def _check_target(job: Job) -> None:
    target = job.target
    if target.is_dir() or target.suffix.lower() not in FORMATS:
        raise UserError(f"--output must be a file that ends in one of {', '.join(FORMATS)}.")
    if target.exists() and job.source.exists() and target.samefile(job.source):
        raise UserError("--output is the input file. Give it another name.")
    if target.exists() and not job.overwrite and not job.journal.exists():
        raise UserError(f"{target} exists. Give another --output, or pass --overwrite.")


def _layout(job: Job, found: InputSummary) -> Layout:
    if not found.is_openai:
        return ColumnLayout(job.defaults, job.chat, found.kinds)
    if FORMATS[job.target.suffix.lower()] != "jsonl":
        raise UserError(f"{job.source} is an OpenAI batch, so --output must be a .jsonl file.")
    if job.chat:
        raise UserError(f"{job.source} is an OpenAI batch, whose rows name a route. Drop --chat.")
    return OpenAiLayout(job.defaults)


def _settings(job: Job, found: InputSummary, options: RuntimeOptions) -> dict[str, Any]:
    """What decides the answers. Sizes, devices and replicas may change between attempts."""
    backend = options.backend_options
    runs_model = all(one.runs_model for one in possible_backends(options.backend))
    flags = asdict(options.model) | {
        "quantize": backend.quantize,
        "random_weights": backend.random_weights,
        "backend": None if runs_model else options.backend,
        "chat": job.chat,
        "encoding": job.encoding,
    }
    named = {flag_name(name): value for name, value in flags.items()}
    return {"the input file": found.digest, "the sampling parameters": job.defaults, **named}


def _answer(
    job: Job, found: InputSummary, layout: Layout, journal: Journal, runner: TaskRunner
) -> None:
    rows = islice(read_rows(job.source, job.encoding), journal.counts.rows, None)
    work = ((row.place, layout.task(row.values)) for row in rows)
    failures = 0
    with closing(Progress(found.rows, "Rows", done=journal.counts.rows)) as bar:
        for ready in in_order(
            runner, work, lambda _, event: bar.advance(tokens=layout.tokens(event))
        ):
            answers = []
            for place, event in ready:
                answer = layout.answer(event)
                answers.append((answer.error is None, answer.json))
                if answer.error is not None and (failures := failures + 1) <= _FAILURES_SHOWN:
                    bar.warn(f"{job.source}, {place} failed: {answer.error}")
            journal.append(answers)


def _write(job: Job, found: InputSummary, layout: Layout, journal: Journal) -> None:
    """The output appears whole or not at all."""
    unfinished = job.target.with_name(job.target.name + ".partial")
    pairs = zip(read_rows(job.source, job.encoding), journal.answers(), strict=True)
    rows: Iterator[dict[str, Any]] = (layout.output_row(row.values, added) for row, added in pairs)
    suffix = job.target.suffix.lower()
    try:
        if isinstance(layout, OpenAiLayout) or FORMATS[suffix] == "jsonl":
            jsonl.write(unfinished, rows)
        elif FORMATS[suffix] == "csv":
            names = [*found.kinds, *layout.kinds]
            csv.write(unfinished, "\t" if suffix == ".tsv" else ",", names, rows)
        else:
            from tgi_trtllm._jobs.files import parquet

            if format_of(job.source, job.encoding) == "parquet":
                parquet.extend(unfinished, job.source, layout.kinds, journal.answers())
            else:
                parquet.write(unfinished, found.kinds | layout.kinds, rows)
        with unfinished.open("rb") as file:
            os.fsync(file.fileno())
        unfinished.replace(job.target)
    finally:
        unfinished.unlink(missing_ok=True)
