from typing import Any, NamedTuple

import pytest

from tests.embedded.checkpoints import VARIANTS, save_random

# transformers 4 has no Qwen3.5, and the quantizers are installed for 5.
NEED_TRANSFORMERS_5 = ["test_other_gpus.py", "test_quantized_checkpoints.py", "test_recurrent.py"]
collect_ignore = [] if "qwen3.5" in VARIANTS else NEED_TRANSFORMERS_5


class Tiny(NamedTuple):
    folder: Any
    reference: Any


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return Tiny(folder, save_random(folder, "llama"))
