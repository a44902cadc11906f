"""A row with its states."""

from typing import NamedTuple

from torch import Tensor

from tgi_trtllm._capture.rows import TokenizedRow


class Sample(NamedTuple):
    row: TokenizedRow
    states: Tensor
    """[tokens, layers, width] on the host."""
