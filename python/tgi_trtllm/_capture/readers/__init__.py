"""The backends that can give their hidden states."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from tgi_trtllm._capture.result import Skipped
from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.sample import Sample
from tgi_trtllm._capture.spec import Spec
from tgi_trtllm._runtime import RuntimePlan


class StateReader(Protocol):
    max_tokens: int
    vocab_size: int

    def read(self, rows: Iterable[TokenizedRow]) -> Iterator[Sample | Skipped]:
        """One for each row, in any order. The rows are within the two limits."""

    def close(self) -> None: ...


def open_reader(plan: RuntimePlan, spec: Spec) -> StateReader:
    if plan.backend == "llmapi":
        from tgi_trtllm._capture.readers.llmapi import LlmApiReader

        return LlmApiReader(plan.model, plan.options, spec)
    from tgi_trtllm._capture.readers.embedded import EmbeddedReader

    return EmbeddedReader.load(plan.model.folder, plan.model.config, plan.options, spec.taps)
