from typing import Any, NamedTuple

import pytest

from tests.embedded.checkpoints import save_random


class Tiny(NamedTuple):
    folder: Any
    reference: Any


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return Tiny(folder, save_random(folder, "llama"))
