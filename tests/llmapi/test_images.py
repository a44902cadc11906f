"""What images need on this backend alone. The conformance suite has their answers."""

import pytest

from tests.images.checkpoints import picture, save_checkpoint, user, with_urls
from tests.llmapi.environment import calls, set_fault, stand_in_environment
from tgi_trtllm._model.resolve import resolve_checkpoint
from tgi_trtllm._options import ModelOptions
from tgi_trtllm._self_check import checks
from tgi_trtllm._self_check.reference import Reference
from tgi_trtllm._self_check.server import Server

pytestmark = pytest.mark.slow

WITH_IMAGES = [user("One\n", picture(0), "and", picture(1, (30, 80)))]
WITHOUT = [user("No picture.")]
WHALE = "鲸"
GREEDY = {"temperature": 0, "return_token_ids": True}


def ask(server, messages, **options):
    body = {"messages": with_urls(messages)} | GREEDY | options
    return server.http.post("/v1/chat/completions", json=body)


def test_a_segment_ends_on_a_whole_character(start_server, tmp_path):
    """The minimum makes a segment of the first token, and the next goes on from its text."""
    _, processor = save_checkpoint(tmp_path / "model", "qwen3-vl")
    library = stand_in_environment(tmp_path, "1.3.0")
    server = start_server("--model-id", tmp_path / "model", "--backend", "llmapi", env=library)
    whale = processor.tokenizer.encode(WHALE)
    # Each byte is the likeliest until it has been used.
    options = {"logit_bias": dict(zip(whale, (100, 70, 40), strict=True)), "repetition_penalty": 50}
    answer = ask(server, WITH_IMAGES, max_tokens=5, min_tokens=1, **options).json()
    assert answer["choices"][0]["message"]["content"].startswith(WHALE)
    assert calls(library, "generate_async")[-1]["prompt"] == answer["prompt_token_ids"] + whale
    # This release can prepare a prompt outside the event loop.
    threads = {call["thread"].partition("_")[0] for call in calls(library, "preprocess")}
    assert threads == {"asyncio"}


def test_an_image_token_in_an_answer_never_returns_in_a_prompt(start_server, tmp_path):
    """The library would take it for a place of an image, also of another request's."""
    model, _ = save_checkpoint(tmp_path / "model", "gemma3")
    library = stand_in_environment(tmp_path)
    server = start_server("--model-id", tmp_path / "model", "--backend", "llmapi", env=library)
    eager = {"logit_bias": {model.config.image_token_id: 100}, "max_tokens": 3}
    for chat in (WITH_IMAGES, WITHOUT):
        assert ask(server, chat, **eager).is_success
        assert "answer holds <image_soft_token>" in ask(server, chat, min_tokens=1, **eager).text
        assert ask(server, WITH_IMAGES, max_tokens=2).is_success


def test_images_are_refused_if_the_library_cannot_hash_them(start_server, tmp_path):
    save_checkpoint(tmp_path / "model", "qwen3-vl")
    set_fault(library := stand_in_environment(tmp_path), "hash")
    server = start_server("--model-id", tmp_path / "model", "--backend", "llmapi", env=library)
    assert "takes only text on the llmapi backend" in ask(server, WITH_IMAGES).text
    assert ask(server, WITHOUT, max_tokens=2).is_success


def test_self_check_holds_images_against_transformers(start_server, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "TOLERANCE", 0.01)
    save_checkpoint(folder := tmp_path / "model", "gemma3")
    library = stand_in_environment(tmp_path)
    server = start_server("--model-id", folder, "--backend", "llmapi", env=library)
    model = resolve_checkpoint(ModelOptions(str(folder)), weights=True, trust_remote_code=False)
    reference = Reference(model)
    assert not any("vision" in name for name in reference.random_adapter(tmp_path / "adapter", 0))
    checks.Checks(Server(server.port, ""), reference).of_requests()["images"]()
