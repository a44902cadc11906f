import pytest

from tgi_trtllm import LLM


@pytest.fixture(scope="session")
def llm(default_model):
    with LLM(default_model, backend="embedded", device="cpu", max_total_tokens=512) as llm:
        yield llm


@pytest.fixture(scope="session")
def echo(default_model):
    """Answers with the prompt's own tokens, over and over."""
    with LLM(default_model, backend="synthetic", max_batch_size=8) as llm:
        yield llm
