"""A row with its states."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tgi_trtllm._capture.rows import TokenizedRow


class Sample(NamedTuple):
    row: TokenizedRow
    states: Tensor
    """[tokens, taps, width] on the host, valid once `wait` has returned."""
    wait: Callable[[], None] = lambda: None
