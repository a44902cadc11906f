"""A whole capture: decide what to keep, compute what is missing, and report."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial

from tgi_trtllm._backends.select import possible_backends
from tgi_trtllm._capture.readers import cannot_capture
from tgi_trtllm._capture.record import as_version_1, begin_or_resume, own_settings
from tgi_trtllm._capture.result import RESULT, SETTINGS, Captured, CaptureResult, Skipped
from tgi_trtllm._capture.rows import RowSource, RowTokenizer, TokenizedRow, open_input
from tgi_trtllm._capture.spec import Spec, choose_format, choose_layers
from tgi_trtllm._capture.stores import Store, open_store
from tgi_trtllm._capture.stores.folder import Folder
from tgi_trtllm._capture.worker import CaptureRunner, Outcome
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._jobs.files.row import Row
from tgi_trtllm._jobs.input import JobInput
from tgi_trtllm._jobs.job import RowLabel, run_job
from tgi_trtllm._jobs.settings import ModelSettings, describe_model
from tgi_trtllm._model.model import setting
from tgi_trtllm._offline.events import EngineStopped
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._scratch import digest
from tgi_trtllm._trt_engines.locate import holds_engine

_LOGGED_SKIPS = 20
logger = logging.getLogger(__name__)


def run_capture(
    options: RuntimeOptions,
    source: RowSource,
    output: str,
    *,
    format: str | None,
    layers: Sequence[int] | None,
    final_layer: bool,
    replication: Replication,
) -> CaptureResult:
    output, format = choose_format(output, format)
    _refuse_unsupported(options, replication.replicas)
    with closing(open_input(source)) as rows:
        model, description = describe_model(options)
        depth = setting(model, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
        if not isinstance(depth, int):
            raise UserError(f"The config.json of {model.id} lacks num_hidden_layers. Add it.")
        spec = Spec(output, format, choose_layers(layers, depth), final_layer, depth)
        model_settings = ModelSettings(options)
        settings = {"input": rows.digest, **own_settings(spec), **model_settings.values}
        version_1 = partial(as_version_1, spec, rows, model, description, options.backend_options)
        tokenizer = RowTokenizer(description)

        with closing(open_store(spec)) as store, store.claim():
            resumes = begin_or_resume(store, spec, settings, version_1)
            job = _CaptureJob(spec, store, tokenizer, replication, resumes)
            try:
                run_job(job, rows, model_settings, options, replication)
            except EngineStopped as error:
                raise UserError(f"{error}\nThe same command resumes the capture.") from error

            outcomes = sorted(job.outcomes, key=lambda outcome: outcome.row)
            samples = [outcome for outcome in outcomes if isinstance(outcome, Captured)]
            skipped = [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
            others = tuple(map(store.record_name, (SETTINGS, RESULT)))
            if isinstance(store, Folder) and format == "speculators":
                from tgi_trtllm._capture.dataset import write_dataset

                kept = _rows_again(rows, tokenizer, {outcome.row for outcome in skipped})
                others += write_dataset(store, kept, digest([settings, len(samples)]))
            width = setting(model, "hidden_size", "n_embd", "d_model")
            result = CaptureResult(output, spec.layers, width, samples, skipped, others)
            store.put_record(RESULT, json.dumps(result.record()).encode())
    _report(result)
    return result


class _CaptureJob:
    def __init__(
        self,
        spec: Spec,
        store: Store,
        tokenizer: RowTokenizer,
        replication: Replication,
        resumes: bool,
    ) -> None:
        self._store, self._tokenizer = store, tokenizer
        self.make_runner = partial(CaptureRunner, spec, None if replication.on_ray else store)
        self.resumes = resumes
        self.outcomes: list[Outcome] = []

    def task(self, number: int, row: Row) -> TokenizedRow | None:
        tokens = self._tokenizer.encode(number, row)
        if isinstance(tokens, TokenizedRow) and self._store.holds(tokens):
            names = self._store.names(number)
            self.outcomes.append(Captured(number, len(tokens.ids), names, resumed=True))
            return None
        self._store.discard(number)
        if isinstance(tokens, Skipped):
            self.outcomes.append(tokens)
            return None
        return tokens

    def tokens(self, outcome: Outcome) -> int:
        return outcome.tokens if isinstance(outcome, Captured) else 0

    def store(self, outcomes: list[tuple[RowLabel, Outcome]]) -> list[str]:
        """The runners have written the samples, and skipped rows are reported at the end."""
        self.outcomes += (outcome for _, outcome in outcomes)
        return []


def _refuse_unsupported(asked: RuntimeOptions, replicas: int | None) -> None:
    able = any(backend.capture for backend in possible_backends(asked.backend))
    if not able or holds_engine(asked.model.model_id, asked.model.revision):
        raise cannot_capture()
    if asked.backend_options.speculate:
        raise UserError("Capture generates nothing. Leave out --speculate and --draft-model-id.")
    if asked.backend_options.enable_lora:
        raise UserError("Capture applies no adapter. Merge it into the model, or leave it out.")
    if replicas is not None and (type(replicas) is not int or replicas < 1):
        raise UserError(f"--replicas must be 1 or more, not {replicas!r}.")


def _rows_again(
    rows: JobInput, tokenizer: RowTokenizer, skipped: set[int]
) -> Iterator[TokenizedRow | None]:
    """Tokenizing twice is cheap beside the model, and keeps a large input out of memory."""
    for number, row in enumerate(rows):
        tokens = None if number in skipped else tokenizer.encode(number, row)
        yield tokens if isinstance(tokens, TokenizedRow) else None


def _report(result: CaptureResult) -> None:
    for skipped in result.skipped[:_LOGGED_SKIPS]:
        logger.warning("Row %d was not captured: %s", skipped.row, skipped.reason)
    if len(result.skipped) > _LOGGED_SKIPS:
        logger.warning("%s lists all %d such rows", RESULT, len(result.skipped))
