from typing import Any, NamedTuple

import pytest

from tests.embedded.checkpoints import VARIANTS, save_random

# transformers 4 has no Qwen3.5, and the quantizers are installed for 5.
collect_ignore = (
    [] if "qwen3.5" in VARIANTS else ["test_quantized_checkpoints.py", "test_recurrent.py"]
)


class Tiny(NamedTuple):
    folder: Any
    reference: Any


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return Tiny(folder, save_random(folder, "llama"))
