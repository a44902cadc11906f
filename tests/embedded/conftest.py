from contextlib import closing
from typing import Any, NamedTuple

import pytest

from tests.embedded.checkpoints import VARIANTS, save_random
from tests.embedded.ranks import SharedRanks

# transformers 4 has no Qwen3.5 or Gemma 4, and the quantizers are installed for 5.
NEED_TRANSFORMERS_5 = [
    "test_mixed_heads.py",
    "test_other_gpus.py",
    "test_quantized_checkpoints.py",
    "test_recurrent.py",
]
collect_ignore = [] if "qwen3.5" in VARIANTS else NEED_TRANSFORMERS_5


class Tiny(NamedTuple):
    folder: Any
    reference: Any


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return Tiny(folder, save_random(folder, "llama"))


@pytest.fixture(scope="session")
def two_ranks():
    with closing(SharedRanks(2)) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def three_ranks():
    """More than the test models have KV heads."""
    with closing(SharedRanks(3)) as ranks:
        yield ranks
