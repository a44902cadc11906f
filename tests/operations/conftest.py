import pytest

from tests.operations.clients import wait_until_idle
from tests.operations.faulty import FaultyServer


@pytest.fixture
def start_scripted(tmp_path):
    """Starts a server for one test, which may end it."""
    servers = []

    def start(*flags, **options):
        servers.append(FaultyServer(tmp_path, *flags, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


@pytest.fixture(scope="package")
def shared_scripted(tmp_path_factory):
    flags = ["--max-concurrent-requests", 16, "--max-batch-size", 4]
    flags += ["--json-output", "--prometheus-port", 0]
    with FaultyServer(tmp_path_factory.mktemp("scripted"), *flags) as server:
        yield server


@pytest.fixture
def scripted(shared_scripted):
    """An idle server that admits 16 sequences, runs 4, and logs in JSON."""
    yield shared_scripted
    shared_scripted.recover()
    wait_until_idle(shared_scripted)
