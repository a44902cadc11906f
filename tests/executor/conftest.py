import pytest

from tests.executor.stand_in import stand_in_environment


@pytest.fixture
def machine(tmp_path):
    return stand_in_environment(tmp_path)
