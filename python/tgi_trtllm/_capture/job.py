"""A whole capture: decide what to keep, find what is missing, compute it, and report."""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

from tgi_trtllm._backends.select import possible_backends
from tgi_trtllm._capture.readers import cannot_capture, open_reader
from tgi_trtllm._capture.result import RESULT, SETTINGS, VERSION, Captured, CaptureResult, Skipped
from tgi_trtllm._capture.rows import Lines, RowTokenizer, TokenizedRow
from tgi_trtllm._capture.spec import Spec, choose_format, choose_layers
from tgi_trtllm._capture.stores import Store, open_store
from tgi_trtllm._capture.stores.folder import Folder
from tgi_trtllm._capture.worker import capture_rows
from tgi_trtllm._errors import UserError
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._model.description import describe
from tgi_trtllm._model.fingerprint import fingerprint
from tgi_trtllm._model.model import setting
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._runtime import RuntimePlan, plan
from tgi_trtllm._scratch import digest
from tgi_trtllm._trt_engines.locate import holds_engine

_LOG_EVERY_SECONDS = 10
_LOGGED_SKIPS = 20
_TOKENIZING = ("tokenizer_json", "chat_templates", "special_tokens")
_CHANGING_STATES = ("dtype", "quantize", "kv_cache_dtype", "random_weights")
logger = logging.getLogger(__name__)


def run_capture(
    asked: RuntimeOptions,
    lines: Lines,
    output: str,
    *,
    format: str | None,
    layers: Sequence[int] | None,
    final_layer: bool,
    replication: Replication,
) -> CaptureResult:
    output, format = choose_format(output, format)
    _refuse_unsupported(asked, replication.replicas)
    count, input_digest = lines.measure()
    if not count:
        raise UserError("The input has no rows.")
    planned = plan(asked)
    model, options = planned.model, planned.options
    depth = setting(model, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if not isinstance(depth, int):
        raise UserError(f"The config.json of {model.id} lacks num_hidden_layers. Add it.")
    spec = Spec(output, format, choose_layers(layers, depth), final_layer, depth)
    description = describe(model, asked.model, trust_remote_code=options.trust_remote_code)
    settings = {
        "version": VERSION,
        "model": fingerprint(model),
        "tokenizer": digest([description[key] for key in _TOKENIZING]),
        "input": input_digest,
        "format": format,
        "layers": list(spec.layers),
        "final_layer": final_layer,
    } | {name: getattr(options, name) for name in _CHANGING_STATES}

    encoder = RowTokenizer(description)
    outcomes: list[Captured | Skipped] = []
    with closing(open_store(spec)) as store, store.claim():
        _begin_or_resume(store, settings, output)
        missing = _missing(lines, encoder, store, outcomes)
        if (first := next(missing, None)) is not None:
            rows = chain([first], missing)
            if replication == (None, None):
                fresh = _capture_here(planned, spec, store, rows)
            else:
                from tgi_trtllm._capture.replicas import capture_on_replicas

                fresh = capture_on_replicas(asked, spec, rows, replication)
            _follow(fresh, outcomes, count)

        outcomes.sort(key=lambda outcome: outcome.row)
        samples = [outcome for outcome in outcomes if isinstance(outcome, Captured)]
        skipped = [outcome for outcome in outcomes if isinstance(outcome, Skipped)]
        others = tuple(map(store.record_name, (SETTINGS, RESULT)))
        if isinstance(store, Folder) and format == "speculators":
            from tgi_trtllm._capture.dataset import write_dataset

            kept = _rows_again(lines, encoder, {outcome.row for outcome in skipped})
            others += write_dataset(store, kept, digest([settings, len(samples)]))
        width = setting(model, "hidden_size", "n_embd", "d_model")
        result = CaptureResult(output, spec.layers, width, samples, skipped, others)
        store.put_record(RESULT, json.dumps(result.record()).encode())
    _report(result)
    return result


def _refuse_unsupported(asked: RuntimeOptions, replicas: int | None) -> None:
    able = any(backend.capture for backend in possible_backends(asked.backend))
    if not able or holds_engine(asked.model.model_id, asked.model.revision):
        raise cannot_capture()
    if asked.backend_options.speculate:
        raise UserError("Capture generates nothing. Leave out --speculate and --draft-model-id.")
    if replicas is not None and (type(replicas) is not int or replicas < 1):
        raise UserError(f"--replicas must be 1 or more, not {replicas!r}.")


def _begin_or_resume(store: Store, settings: dict[str, Any], output: str) -> None:
    if (content := store.get_record(SETTINGS)) is not None:
        try:
            earlier = json.loads(content)
            changed = [name for name, value in settings.items() if earlier[name] != value]
        except (KeyError, TypeError, ValueError):
            raise UserError(
                f"{SETTINGS} in {output} is damaged, or another version's. Use another --output."
            ) from None
        if not changed:
            return
        if not (isinstance(store, Folder) and store.clear_if_sampleless()):
            raise UserError(
                f"{output} holds a capture that differs in {', '.join(changed)}. Repeat that one's "
                "command to resume it, or use another --output."
            )
    store.put_record(SETTINGS, json.dumps(settings, indent=2).encode())


def _missing(
    lines: Lines, encoder: RowTokenizer, store: Store, outcomes: list[Captured | Skipped]
) -> Iterator[TokenizedRow]:
    """The rows to compute. The others go straight to `outcomes`."""
    for number, line in enumerate(lines):
        row = encoder.encode(number, line)
        if isinstance(row, Skipped):
            outcomes.append(row)
        elif store.has(number):
            outcomes.append(Captured(number, len(row.ids), store.names(number), resumed=True))
        else:
            yield row


def _rows_again(
    lines: Lines, encoder: RowTokenizer, skipped: set[int]
) -> Iterator[TokenizedRow | None]:
    """Tokenizing twice is cheap beside the model, and keeps a large input out of memory."""
    for number, line in enumerate(lines):
        row = None if number in skipped else encoder.encode(number, line)
        yield row if isinstance(row, TokenizedRow) else None


def _capture_here(
    planned: RuntimePlan, spec: Spec, store: Store, rows: Iterable[TokenizedRow]
) -> Iterator[Captured | Skipped]:
    with closing(open_reader(planned, spec)) as source:
        yield from capture_rows(source, store, rows)


def _follow(
    fresh: Iterable[Captured | Skipped], outcomes: list[Captured | Skipped], count: int
) -> None:
    reported = time.monotonic()
    for outcome in fresh:
        outcomes.append(outcome)
        if time.monotonic() - reported > _LOG_EVERY_SECONDS:
            logger.info("%d of %d rows", len(outcomes), count)
            reported = time.monotonic()


def _report(result: CaptureResult) -> None:
    for skipped in result.skipped[:_LOGGED_SKIPS]:
        logger.warning("Row %d was not captured: %s", skipped.row, skipped.reason)
    if len(result.skipped) > _LOGGED_SKIPS:
        logger.warning("%s lists all %d such rows", RESULT, len(result.skipped))
