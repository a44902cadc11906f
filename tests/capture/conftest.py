import pytest

from tests.capture.target import Target


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return Target(tmp_path_factory.mktemp("target"))
