import pytest


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TGI_TRTLLM_CACHE", str(folder))
    return folder
