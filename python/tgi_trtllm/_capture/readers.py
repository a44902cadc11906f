"""Runs rows through a backend, for their hidden states."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

from tgi_trtllm._backends.hidden_states import Failure, HiddenStateReader, Prompt
from tgi_trtllm._backends.select import all_backends
from tgi_trtllm._capture.result import Skipped
from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.sample import Sample
from tgi_trtllm._capture.spec import Spec
from tgi_trtllm._capture.watchdog import WatchedReader
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm._options.watchdog import watchdog_seconds
from tgi_trtllm._runtime import plan


class StateReader:
    def __init__(self, reader: HiddenStateReader) -> None:
        self.max_tokens = reader.max_tokens
        self.vocab_size = reader.vocab_size
        self._reader = reader

    def read(self, rows: Iterable[TokenizedRow]) -> Iterator[Sample | Skipped]:
        """One for each row, in any order. The rows are within the two limits."""
        in_flight: dict[int, TokenizedRow] = {}

        def prompts() -> Iterator[Prompt]:
            for row in rows:
                in_flight[row.number] = row
                yield Prompt(row.number, row.ids.tolist())

        for outcome in chain.from_iterable(self._reader.read(prompts())):
            row = in_flight.pop(outcome.number)
            if isinstance(outcome, Failure):
                yield Skipped(row.number, outcome.reason)
            else:
                yield Sample(row, outcome.states)

    def close(self) -> None:
        self._reader.close()


def open_reader(options: RuntimeOptions, spec: Spec) -> StateReader:
    planned = plan(options)
    backend = planned.backend
    if backend.capture is None:
        raise cannot_capture()
    load = partial(backend.capture, planned.model, planned.options, spec.kept_layers, spec.depth)
    return StateReader(WatchedReader(load, watchdog_seconds(options, backend.devices)))


def cannot_capture() -> UserError:
    able = " or ".join(sorted(backend.name for backend in all_backends() if backend.capture))
    return UserError(f"Only a checkpoint on --backend {able} gives its hidden states. Use one.")
