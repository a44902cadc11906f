"""Where samples go. A sample is whole or absent, and holds the tokens that it was made from."""

from contextlib import AbstractContextManager
from typing import Protocol

from tgi_trtllm._capture.rows import TokenizedRow
from tgi_trtllm._capture.sample import Sample
from tgi_trtllm._capture.spec import MOONCAKE, Spec


class Store(Protocol):
    def claim(self) -> AbstractContextManager[None]:
        """Held for a whole job, by the process that runs it."""

    def names(self, row: int) -> tuple[str, ...]: ...

    def holds(self, row: TokenizedRow) -> bool:
        """Whether a whole sample is stored under the row's number, with its ids and loss mask."""

    def discard(self, row: int) -> None:
        """Removes whatever is stored under that number."""

    def clear_if_sampleless(self) -> bool:
        """A run that captured nothing must not bind the next to the options that failed."""

    def put(self, sample: Sample) -> None:
        """Several threads and processes call this at once, for different rows."""

    def get_record(self, name: str) -> bytes | None: ...

    def put_record(self, name: str, content: bytes) -> None: ...

    def record_name(self, name: str) -> str: ...

    def close(self) -> None: ...


def open_store(spec: Spec) -> Store:
    from tgi_trtllm._capture.stores.folder import Folder
    from tgi_trtllm._capture.stores.mooncake import Mooncake

    return Mooncake(spec) if spec.output.startswith(MOONCAKE) else Folder(spec)
