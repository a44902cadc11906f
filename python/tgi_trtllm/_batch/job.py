"""The `batch` command: answers gather in a journal, and then become the output file."""

import logging
import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tgi_trtllm._batch.columns import InputColumns, read_options
from tgi_trtllm._batch.journal import Counts, Journal
from tgi_trtllm._batch.layouts import ColumnLayout, OpenAiLayout
from tgi_trtllm._batch.retries import RetryingRunner
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._jobs.files import csv, jsonl
from tgi_trtllm._jobs.files.reading import FORMATS, format_of
from tgi_trtllm._jobs.files.row import Row
from tgi_trtllm._jobs.input import JobInput
from tgi_trtllm._jobs.job import RowLabel, run_job
from tgi_trtllm._jobs.settings import ModelSettings, Settings, file_digest, runs_model
from tgi_trtllm._offline.events import EngineStopped, Event, Refused
from tgi_trtllm._offline.tasks import Task
from tgi_trtllm._options import RuntimeOptions

logger = logging.getLogger(__name__)

Layout = OpenAiLayout | ColumnLayout


@dataclass(frozen=True)
class BatchJob:
    source: Path
    target: Path
    defaults: dict[str, Any]
    """Sampling parameters for rows that leave them out."""
    chat: bool
    encoding: str | None
    overwrite: bool
    prompt_column: str | None = None

    @property
    def journal(self) -> Path:
        return self.target.with_name(self.target.name + ".progress")


def run(batch: BatchJob, options: RuntimeOptions, replication: Replication) -> Counts:
    _check_target(batch)
    columns = InputColumns(batch.source, batch.prompt_column)
    reading = read_options(batch.encoding, batch.prompt_column)
    try:
        with closing(JobInput(batch.source, reading, columns.add)) as rows:
            layout = _layout(batch, columns, options.backend_options.enable_lora)
            batch.target.parent.mkdir(parents=True, exist_ok=True)
            model = ModelSettings(options)
            with closing(_open_journal(batch, rows, model, options)) as journal:
                run_job(_BatchJob(batch, layout, journal), rows, model, options, replication)
                _write(batch, columns, layout, zip(rows, journal.answers(), strict=True))
                batch.journal.unlink()
                return journal.counts
    except (EngineStopped, OSError) as error:
        if not batch.journal.exists():
            raise UserError(f"{batch.target} was not written: {error}") from None
        again = "the command without --overwrite" if batch.overwrite else "the same command"
        raise UserError(f"{error}. Finished rows are kept, and {again} resumes.") from None


class _BatchJob:
    make_runner = RetryingRunner

    def __init__(self, batch: BatchJob, layout: Layout, journal: Journal) -> None:
        self._source, self._layout, self._journal = batch.source, layout, journal
        self.resumes = journal.resumes

    def task(self, number: int, row: Row) -> Task | Refused | None:
        return None if self._journal.recall(row.digest) else self._layout.task(row)

    def tokens(self, outcome: Event) -> int:
        return self._layout.tokens(outcome)

    def store(self, outcomes: list[tuple[RowLabel, Event]]) -> list[str]:
        answers = [(row, self._layout.answer(event)) for row, event in outcomes]
        self._journal.append((row.digest, each.error is None, each.json) for row, each in answers)
        failed = ((row.place, each.error) for row, each in answers if each.error is not None)
        return [f"{self._source}, {place} failed: {error}" for place, error in failed]


def _check_target(batch: BatchJob) -> None:
    target = batch.target
    if target.is_dir() or target.suffix.lower() not in FORMATS:
        raise UserError(f"--output must be a file that ends in one of {', '.join(FORMATS)}.")
    if target.exists() and batch.source.exists() and target.samefile(batch.source):
        raise UserError("--output is the input file. Give it another name.")
    if target.exists() and not batch.overwrite and not batch.journal.exists():
        raise UserError(f"{target} exists. Give another --output, or pass --overwrite.")


def _layout(batch: BatchJob, columns: InputColumns, has_adapters: bool) -> Layout:
    if not columns.are_openais():
        return ColumnLayout(
            batch.defaults, batch.chat, columns.kinds, batch.prompt_column, has_adapters
        )
    if FORMATS[batch.target.suffix.lower()] != "jsonl":
        raise UserError(f"{batch.source} is an OpenAI batch, so --output must be a .jsonl file.")
    if batch.chat:
        raise UserError(f"{batch.source} is an OpenAI batch, whose rows name a route. Drop --chat.")
    return OpenAiLayout(batch.defaults)


def _open_journal(
    batch: BatchJob, rows: JobInput, model: ModelSettings, options: RuntimeOptions
) -> Journal:
    settings = {"the input file": rows.digest, **_own_settings(batch), **model.values}
    version_1 = partial(_as_version_1, batch, rows, options)
    return Journal(batch.journal, settings, afresh=batch.overwrite, version_1=version_1)


def _own_settings(batch: BatchJob) -> dict[str, Any]:
    return {
        "the sampling parameters": batch.defaults,
        "--chat": batch.chat,
        "--prompt-column": batch.prompt_column,
    }


def _as_version_1(
    batch: BatchJob, rows: JobInput, options: RuntimeOptions
) -> tuple[Settings, Iterable[bytes]]:
    logger.warning(
        "%s is from release 0.1.0, which could not tell if the model's files or precision changed, "
        "or if the input was saved during a run. If either happened, pass --overwrite.",
        batch.journal,
    )
    model, backend = options.model, options.backend_options
    settings = {
        "the input file": file_digest(batch.source),
        **_own_settings(batch),
        "--encoding": batch.encoding,
        "--model-id": model.model_id,
        "--revision": model.revision,
        "--tokenizer-name": model.tokenizer_name,
        "--tokenizer-config-path": model.tokenizer_config_path,
        "--chat-template": model.chat_template,
        "--quantize": backend.quantize,
        "--random-weights": backend.random_weights,
        "--backend": None if runs_model(options) else options.backend,
    }
    return settings, (row.digest for row in rows)


def _write(
    batch: BatchJob,
    columns: InputColumns,
    layout: Layout,
    answered: Iterable[tuple[Row, dict[str, Any]]],
) -> None:
    """The output appears whole or not at all."""
    unfinished = batch.target.with_name(batch.target.name + ".partial")
    rows = (layout.output_row(row.values, answer) for row, answer in answered)
    suffix = batch.target.suffix.lower()
    try:
        if isinstance(layout, OpenAiLayout) or FORMATS[suffix] == "jsonl":
            jsonl.write(unfinished, rows)
        elif FORMATS[suffix] == "csv":
            names = [*columns.kinds, *layout.kinds]
            csv.write(unfinished, "\t" if suffix == ".tsv" else ",", names, rows)
        else:
            from tgi_trtllm._jobs.files import parquet

            if format_of(batch.source, batch.encoding) == "parquet":
                parquet.extend(unfinished, layout.kinds, answered)
            else:
                parquet.write(unfinished, columns.kinds | layout.kinds, rows)
        with unfinished.open("rb") as file:
            os.fsync(file.fileno())
        unfinished.replace(batch.target)
    finally:
        unfinished.unlink(missing_ok=True)
