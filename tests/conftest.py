import contextlib

import pytest

from tests.support.models import DEFAULT_MODEL, model_folder
from tests.support.server import Server


def pytest_addoption(parser):
    group = parser.getgroup("the conformance suite on a real GPU")
    group.addoption("--conformance", metavar="FLAGS", help="test the server that these flags start")
    group.addoption(
        "--conformance-model",
        metavar="ID",
        default=DEFAULT_MODEL,
        help="a small chat model on the Hub",
    )
    group.addoption("--conformance-vision-model", metavar="ID", help="a small Qwen3-VL on the Hub")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A folder's tests share servers, so they go to the same worker."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            item.add_marker(pytest.mark.xdist_group(item.path.parent.name))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def default_model():
    return model_folder()


@pytest.fixture(scope="session")
def server():
    """The default model on the embedded engine, in float32 like `reference`."""
    with Server("--backend", "embedded", "--device", "cpu") as server:
        yield server


@pytest.fixture(scope="session")
def synthetic_server():
    """Answers with the prompt's own tokens, over and over."""
    with Server("--backend", "synthetic") as server:
        yield server


@pytest.fixture
def start_server():
    """Starts servers that are stopped when the test ends."""
    with contextlib.ExitStack() as servers:
        yield lambda *flags, **options: servers.enter_context(Server(*flags, **options))


@pytest.fixture(scope="session")
def reference(default_model):
    from tests.support.reference import Reference

    return Reference(default_model)
