"""One suite for every backend. It knows a server only by its HTTP API, and takes the right answers
from transformers, so it also tests the real TensorRT-LLM on a GPU:

    pytest tests/conformance --conformance '--backend executor'
"""

import shlex
from functools import cache
from pathlib import Path

import pytest

from tests.conformance.backends import backend_server
from tests.conformance.client import Backend
from tests.conformance.setups import Default
from tests.support.models import model_folder
from tests.support.server import Server

# In log probability. On the CPU both sides work in float32; a GPU works in 16 bits.
CPU_TOLERANCE = 0.002
GPU_TOLERANCE = 0.3
ENGINE_BUILD_SECONDS = 3600
GIVEN = "given"


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    mark, option = metafunc.definition.get_closest_marker("setups"), metafunc.config.getoption
    servers = []
    for kind in mark.args if mark else [Default]:
        if option("--conformance"):
            needs_model = pytest.mark.skip(f"needs {kind.model_option}")
            is_named = kind.model_option and option(kind.model_option)
            marks = {GIVEN: () if is_named else needs_model} if kind.model_option else {}
        else:
            marks = dict.fromkeys(kind.backends, ())
            marks |= dict.fromkeys(kind.slow_backends, pytest.mark.slow)
        servers += [
            pytest.param((kind, name), id=f"{name}-{kind.__name__}", marks=marks[name])
            for name in marks
        ]
    metafunc.parametrize("backend", servers, indirect=True, scope="package")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """One server runs at a time, since it fills a GPU. So the tests of each come together."""
    places = [place for place, item in enumerate(items) if _server_of(item)]
    ours = sorted((items[place] for place in places), key=_server_of)
    for place, item in zip(places, ours, strict=True):
        items[place] = item
        if config.getoption("--conformance"):
            item.add_marker(pytest.mark.timeout(ENGINE_BUILD_SECONDS))


def _server_of(item):
    server = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    is_ours = item.path.parent == Path(__file__).parent and isinstance(server, tuple)
    return (server[0].__name__, server[1]) if is_ours else None


@pytest.fixture(scope="package")
def prepare(request, tmp_path_factory):
    """Makes each kind of setup once."""
    option = request.config.getoption

    @cache
    def prepare(kind):
        scratch = tmp_path_factory.mktemp(kind.__name__)
        if option("--conformance"):
            return kind(scratch, GPU_TOLERANCE, model_folder(option(kind.model_option)))
        return kind(scratch, CPU_TOLERANCE)

    return prepare


@pytest.fixture(scope="package")
def backend(request, prepare, tmp_path_factory):
    kind, name = request.param
    setup, option = prepare(kind), request.config.getoption
    if (kind, name) == (Default, "embedded"):
        yield Backend(request.getfixturevalue("server"), setup)
        return
    if name == GIVEN:
        flags = ["--model-id", option(kind.model_option), *shlex.split(option("--conformance"))]
        server = Server(*flags, *setup.flags, ready=False)
    else:
        server = backend_server(name, tmp_path_factory.mktemp(name), setup)
    with server:
        try:
            server.wait_for_log("Ready", ENGINE_BUILD_SECONDS)
        except RuntimeError:
            refusal = server.log.strip().rpartition("\n")[2]
            if any(str(flag).startswith("--") and flag in refusal for flag in setup.flags):
                pytest.skip(refusal)
            raise
        server.wait_ready()
        yield Backend(server, setup)
        assert server.stop() == 0, server.log


@pytest.fixture
def oracle(backend):
    return backend.setup.oracle
