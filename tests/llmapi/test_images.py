"""Images over HTTP, through the stand-in's own processing, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.images.checkpoints import greedy, inputs_of, picture, save_checkpoint, saved, user
from tests.llmapi.environment import calls, set_fault, stand_in_environment
from tests.llmapi.test_capabilities import column
from tgi_trtllm._model.resolve import resolve_checkpoint
from tgi_trtllm._options import ModelOptions
from tgi_trtllm._self_check import checks
from tgi_trtllm._self_check.reference import Reference
from tgi_trtllm._self_check.server import Server
from tgi_trtllm_client import data_url

pytestmark = pytest.mark.slow

CHATS = [
    [user("One\n", picture(0), "and", picture(1, (30, 80)))],
    [user("One\n", picture(2), "and", picture(1, (30, 80)))],
    [user("No picture.")],
]
WHALE = "鲸"
GREEDY = {"temperature": 0, "return_token_ids": True}


def ask(server, messages, **options):
    def part(one):
        return {"type": "image", "url": data_url(saved(one["image"]))} if "image" in one else one

    messages = [one | {"content": list(map(part, one["content"]))} for one in messages]
    return server.http.post("/v1/chat/completions", json={"messages": messages} | GREEDY | options)


@pytest.mark.parametrize(
    ("name", "release", "heading"),
    [
        ("qwen3-vl", "1.2.1", "llmapi, 1.2 to late 1.3"),
        ("qwen3-vl", "1.3.0", "llmapi from late 1.3"),
        ("gemma3", "1.3.0rc3", "llmapi, 1.2 to late 1.3"),
    ],
)
def test_images_and_text_share_a_batch(start_server, tmp_path, name, release, heading):
    model, processor = save_checkpoint(tmp_path / name, name)
    library = stand_in_environment(tmp_path, release)
    server = start_server("--model-id", tmp_path / name, "--backend", "llmapi", env=library)
    assert server.http.get("/info").json()["capabilities"]["images"] is True
    assert column(heading)["images"] != "no"

    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda chat: ask(server, chat, max_tokens=40), CHATS))
    for chat, answer in zip(CHATS, answers, strict=True):
        inputs = inputs_of(processor, chat)
        given = answer.json()["choices"][0]["token_ids"][:12]
        assert given == greedy(model, inputs, 12)[0][: len(given)]
        sent = [call["prompt"] for call in calls(library, "generate_async")]
        assert inputs["input_ids"][0].tolist() in sent
    assert ask(server, CHATS[0], max_tokens=4, repetition_penalty=1.5).is_success
    threads = {call["thread"].partition("_")[0] for call in calls(library, "preprocess")}
    assert threads == ({"asyncio"} if release == "1.3.0" else set())


def test_the_same_pixels_in_another_shape_are_another_image(start_server, tmp_path):
    model, processor = save_checkpoint(tmp_path / "model", "qwen3-vl")
    library = stand_in_environment(tmp_path)
    server = start_server("--model-id", tmp_path / "model", "--backend", "llmapi", env=library)
    wide, tall = picture(0, (64, 48)), picture(0, (48, 64))
    assert wide.tobytes() == tall.tobytes()

    def cached_tokens(*images):
        chat = [user(*images, "What is this?")]
        answer = ask(server, chat, max_tokens=1, logprobs=True).json()
        [token] = answer["choices"][0]["logprobs"]["content"]
        expected = greedy(model, inputs_of(processor, chat), 1)[1]
        assert [token["logprob"]] == pytest.approx(expected, abs=1e-4)
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached_tokens(wide)
    cached_tokens(tall)
    assert cached_tokens(wide, wide) >= 48  # The first image's tokens.
    cached_tokens(wide, tall)


def test_a_segment_ends_on_a_whole_character(start_server, tmp_path):
    """The minimum makes a segment of the first token, and the next goes on from its text."""
    _, processor = save_checkpoint(tmp_path / "model", "qwen3-vl")
    library = stand_in_environment(tmp_path)
    server = start_server("--model-id", tmp_path / "model", "--backend", "llmapi", env=library)
    whale = processor.tokenizer.encode(WHALE)
    # Each byte is the likeliest until it has been used.
    options = {"logit_bias": dict(zip(whale, (100, 70, 40), strict=True)), "repetition_penalty": 50}
    answer = ask(server, CHATS[0], max_tokens=5, min_tokens=1, **options).json()
    assert answer["choices"][0]["message"]["content"].startswith(WHALE)
    assert calls(library, "generate_async")[-1]["prompt"] == answer["prompt_token_ids"] + whale


def test_an_image_token_in_an_answer_never_returns_in_a_prompt(start_server, tmp_path):
    """The library would take it for a place of an image, also of another request's."""
    model, _ = save_checkpoint(tmp_path / "model", "gemma3")
    library = stand_in_environment(tmp_path)
    server = start_server("--model-id", tmp_path / "model", "--backend", "llmapi", env=library)
    eager = {"logit_bias": {model.config.image_token_id: 100}, "max_tokens": 3}
    for chat in (CHATS[0], CHATS[2]):
        assert ask(server, chat, **eager).is_success
        assert "answer holds <image_soft_token>" in ask(server, chat, min_tokens=1, **eager).text
        assert ask(server, CHATS[0], max_tokens=2).is_success


def test_images_are_refused_if_the_library_cannot_hash_them(start_server, tmp_path):
    save_checkpoint(tmp_path / "model", "qwen3-vl")
    set_fault(library := stand_in_environment(tmp_path), "hash")
    server = start_server("--model-id", tmp_path / "model", "--backend", "llmapi", env=library)
    assert "takes only text on the llmapi backend" in ask(server, CHATS[0]).text
    assert ask(server, CHATS[2], max_tokens=2).is_success


def test_self_check_holds_images_against_transformers(start_server, tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "TOLERANCE", 0.01)
    save_checkpoint(folder := tmp_path / "model", "gemma3")
    library = stand_in_environment(tmp_path)
    server = start_server("--model-id", folder, "--backend", "llmapi", env=library)
    model = resolve_checkpoint(ModelOptions(str(folder)), weights=True, trust_remote_code=False)
    reference = Reference(model)
    assert not any("vision" in name for name in reference.random_adapter(tmp_path / "adapter", 0))
    checks.Checks(Server(server.port, ""), reference).of_requests()["images"]()
