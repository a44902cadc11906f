"""The backends that can give their hidden states."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from tgi_trtllm._capture.result import Skipped
from tgi_trtllm._capture.rows import Row
from tgi_trtllm._capture.sample import Sample
from tgi_trtllm._capture.spec import Spec
from tgi_trtllm._runtime import RuntimePlan


class Source(Protocol):
    max_tokens: int
    vocab_size: int

    def read(self, rows: Iterable[Row]) -> Iterator[Sample | Skipped]:
        """One for each row, in any order. The rows are within the two limits."""

    def close(self) -> None: ...


def open_source(plan: RuntimePlan, spec: Spec) -> Source:
    if plan.backend == "llmapi":
        from tgi_trtllm._capture.sources.llmapi import LlmApi

        return LlmApi(plan.model, plan.options, spec)
    from tgi_trtllm._capture.sources.embedded import Embedded

    return Embedded.load(plan.model.folder, plan.model.config, plan.options, spec.taps)
