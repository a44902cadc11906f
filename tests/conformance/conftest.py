"""One suite for every backend. It knows a server only by its HTTP API, and takes the right answers
from transformers, so it also tests the real TensorRT-LLM on a GPU:

    pytest tests/conformance --conformance '--backend executor'
"""

import shlex

import pytest

from tests.conformance.backends import BACKENDS, backend_server
from tests.conformance.client import Backend
from tests.conformance.oracle import Oracle
from tests.support import server as servers
from tests.support.models import DEFAULT_MODEL, model_folder

# In log probability. On the CPU both sides work in float32; a GPU works in 16 bits.
CPU_TOLERANCE = 0.002
GPU_TOLERANCE = 0.3
ENGINE_BUILD_SECONDS = 3600


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = ["given"] if metafunc.config.getoption("--conformance") else BACKENDS
        metafunc.parametrize("backend", names, indirect=True, scope="package")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--conformance"):
        for item in items:
            item.add_marker(pytest.mark.timeout(ENGINE_BUILD_SECONDS))


@pytest.fixture(scope="package")
def backend(request, tmp_path_factory):
    if request.param == "embedded":
        yield Backend(request.getfixturevalue("server"))
        return
    if request.param == "given":
        model = request.config.getoption("--conformance-model") or DEFAULT_MODEL
        flags = shlex.split(request.config.getoption("--conformance"))
        server = servers.Server("--model-id", model, *flags, ready=False)
    else:
        server = backend_server(request.param, tmp_path_factory.mktemp(request.param))
    with server:
        server.wait_for_log("Ready", ENGINE_BUILD_SECONDS)
        server.wait_ready()
        yield Backend(server)
        assert server.stop() == 0, server.log


@pytest.fixture(scope="package")
def oracle(request):
    if model := request.config.getoption("--conformance-model"):
        from tests.support.reference import Reference

        reference = Reference(model_folder(model))
    else:
        reference = request.getfixturevalue("reference")
    on_gpu = request.config.getoption("--conformance")
    return Oracle(reference, GPU_TOLERANCE if on_gpu else CPU_TOLERANCE)
