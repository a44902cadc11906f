"""What a capture says that it did."""

from dataclasses import asdict, dataclass
from typing import Any

VERSION = 1
"""Of `result.json`."""
SETTINGS, RESULT = "capture.json", "result.json"
DATA_SET = ("data-00000-of-00001.arrow", "token_freq.pt", "dataset_info.json", "state.json")


@dataclass(frozen=True)
class Captured:
    row: int
    tokens: int
    names: tuple[str, ...]
    """Its files under the output folder, or its keys in the store."""
    resumed: bool = False
    """Whether an earlier run wrote it."""


@dataclass(frozen=True)
class Skipped:
    row: int
    reason: str


@dataclass(frozen=True)
class CaptureResult:
    """Every input row is in `samples` or in `skipped`, in order."""

    output: str
    layers: tuple[int, ...]
    hidden_size: int
    samples: list[Captured]
    skipped: list[Skipped]
    other_names: tuple[str, ...]
    """Everything else that is in the output."""

    def record(self) -> dict[str, Any]:
        return {"version": VERSION, **asdict(self)}
