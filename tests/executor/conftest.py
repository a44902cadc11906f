import pytest

from tests.executor.stand_in import stand_in_environment


@pytest.fixture
def machine():
    return stand_in_environment()
