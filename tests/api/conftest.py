import pytest

from tests.api.chat_servers import TemplateServer


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Answers a chat with its last message, and reads that as Hermes calls and reasoning."""
    with TemplateServer(tmp_path_factory.mktemp("scripted"), default="scripted.jinja") as server:
        yield server
