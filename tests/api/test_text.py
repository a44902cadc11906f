"""Text, stopping and counting on every route, against transformers."""

import functools
import json
import math
import shutil

import pytest

from tests.api.routes import RAW_ROUTES, chat_prompt, on_every_route, on_raw_routes, whole
from tests.support.models import copy_tokenizer

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def greedy(reference):
    return functools.cache(reference.greedy)


@pytest.fixture(scope="module")
def tokenizer(reference):
    return reference.tokenizer


@on_raw_routes
def test_an_answer_cut_at_its_length(server, greedy, tokenizer, route):
    answer = route.ask(server, "My name is Olivier and I", max_tokens=5)
    assert (answer.text, answer.finish_reason) == (" am a 25", "length")
    assert answer.prompt_tokens == len(tokenizer("My name is Olivier and I").input_ids)
    assert answer.generated_tokens == 5
    expected = greedy("My name is Olivier and I", 5)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@on_raw_routes
@pytest.mark.parametrize("limit", [1, 5])
def test_an_answer_that_is_only_eos(server, route, limit):
    answer = route.ask(server, "Why is the sky blue?", max_tokens=limit)
    assert (answer.text, answer.generated_tokens) == ("", 1)
    tied = route.is_tgi and limit == 1
    assert answer.finish_reason == route.reason("length" if tied else "eos_token")


def test_generate_is_greedy_with_no_sampling_option(server):
    body = {"inputs": "My name is Olivier and I", "parameters": {"max_new_tokens": 5}}
    assert whole(server.http.post("/generate", json=body)) == {"generated_text": " am a 25"}


@on_every_route
def test_a_chat_runs_to_eos_as_in_transformers(server, greedy, tokenizer, route):
    prompt = chat_prompt(tokenizer, QUESTION)
    expected = greedy(prompt, 30)
    answer = route.ask_as_chat(server, tokenizer, QUESTION)
    assert (answer.text, answer.finish_reason) == (expected.text, route.reason("eos_token"))
    assert answer.prompt_tokens == len(tokenizer(prompt).input_ids)
    assert answer.generated_tokens == len(expected.ids)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


@on_raw_routes
def test_characters_split_over_tokens_come_whole(server, greedy, tokenizer, route):
    expected = greedy("鲸鱼鲸鱼鲸鱼", 6)
    assert "\ufffd" in tokenizer.decode(expected.ids[:1])
    assert route.ask(server, "鲸鱼鲸鱼鲸鱼", max_tokens=6).text == expected.text


# The synthetic backend repeats its prompt, so these say what the model writes.


def repeated(synthetic_server, tokenizer, route, text, **options):
    """The answer that repeats the chat prompt for `text`, and what precedes `text` in it."""
    ids = tokenizer(chat_prompt(tokenizer, text)).input_ids
    options = {"max_tokens": len(ids), "ignore_eos": True} | options
    answer = route.ask_as_chat(synthetic_server, tokenizer, text, **options)
    return answer, tokenizer.decode(ids, skip_special_tokens=True).partition(text)[0]


@on_every_route
def test_any_text_survives_the_event_stream(synthetic_server, tokenizer, route):
    text = '鲸 \U0001d538 🦀 \u2028\u2029\x85\r\n\ndata: [DONE]\n\n"\\'
    answer, before = repeated(synthetic_server, tokenizer, route, text)
    assert answer.text.startswith(before + text)


@on_every_route
@pytest.mark.parametrize(
    ("text", "stop", "kept"),
    [
        ("Yes.\nNext, no.\nNext question: why?", "\nNext question:", "Yes.\nNext, no."),
        ("The old harbour wall", "harb", "The old "),
        ("一鲸鱼", "鲸", "一"),
    ],
    ids=["over tokens", "inside a token", "over bytes"],
)
def test_a_stop_string_ends_the_text(synthetic_server, tokenizer, route, text, stop, kept):
    answer, before = repeated(synthetic_server, tokenizer, route, text, stop=["never", stop])
    assert answer.text == before + kept + (stop if route.is_tgi else "")
    assert answer.finish_reason == route.reason("stop_sequence")
    ids = tokenizer(chat_prompt(tokenizer, text)).input_ids
    assert stop in tokenizer.decode(ids[: answer.generated_tokens])
    assert stop not in tokenizer.decode(ids[: answer.generated_tokens - 1])


def test_every_eos_id_ends_an_answer_and_no_limit_means_the_context(
    start_server, default_model, tokenizer, tmp_path
):
    copy_tokenizer(tmp_path)
    shutil.copyfile(default_model / "config.json", tmp_path / "config.json")
    ids = [7, *tokenizer(" cat dog").input_ids]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    flags = "--backend", "synthetic", "--max-total-tokens", 1500
    server = start_server("--model-id", tmp_path, *flags)
    for route in RAW_ROUTES:
        for prompt in "One cat", "One dog":
            answer = route.ask(server, prompt)
            assert (answer.text, answer.finish_reason) == ("One", route.reason("eos_token"))
        for limit in {}, {"max_tokens": None}, {"max_tokens": 10**6}:
            answer = route.ask(server, "One bird", **limit)
            assert (answer.generated_tokens, answer.finish_reason) == (1498, "length")


@on_every_route
def test_log_probabilities_ignore_the_sampling_filters(server, reference, tokenizer, route):
    top = "top_n_tokens" if route.is_tgi else "top_logprobs" if route.is_chat else "logprobs"
    options = {"temperature": 1, "top_p": 0.01, top: 5, "max_tokens": 1}
    [logprob] = route.ask_as_chat(server, tokenizer, "Name a colour.", **options).logprobs
    ids = tokenizer(chat_prompt(tokenizer, "Name a colour.")).input_ids
    assert math.isfinite(logprob)
    assert logprob == pytest.approx(reference.logprobs(ids)[-1].max().item(), abs=1e-3)


def test_sampling_varies_without_a_seed_and_repeats_with_one(server):
    def texts(**seed):
        options = {"temperature": 2, "max_tokens": 3} | seed
        return {
            route.ask(server, "Invent a name for a boat:", **options).text for route in RAW_ROUTES
        }

    assert len(texts()) > 1
    assert len(texts(seed=7)) == 1
