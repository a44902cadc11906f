"""Greedy answers: their tokens, their text and their endings."""

import pytest

from tests.conformance.setups import Default, ScoringEngine, with_setups

FERRY = "The ferry leaves at"


def test_greedy_tokens_and_log_probabilities_are_the_models(backend, oracle):
    answer = backend.generate(FERRY, 8)
    oracle.assert_greedy(FERRY, answer.ids)
    oracle.assert_logprobs(FERRY, answer.ids, answer.logprobs)
    assert (len(answer.ids), answer.finish_reason) == (8, "length")
    assert FERRY + answer.text == oracle.tokenizer.decode(
        oracle.encode(FERRY) + answer.ids, skip_special_tokens=True
    )


def test_a_stream_joins_to_the_whole_answer_with_no_broken_character(backend):
    prompt = "鲸鱼鲸鱼鲸鱼"
    events = backend.events("/generate_stream", inputs=prompt, parameters={"max_new_tokens": 7})
    pieces = [event["token"]["text"] for event in events]
    assert "".join(pieces) == events[-1]["generated_text"] == backend.generate(prompt, 7).text
    assert "\ufffd" not in "".join(pieces[:-1])


def test_the_eos_token_ends_the_answer_and_is_in_the_details(backend, oracle):
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hello! How can I help you today"},
    ]
    prompt = oracle.tokenizer.apply_chat_template(
        turns, tokenize=False, continue_final_message=True
    )
    answer = backend.generate(prompt, 64)
    last = answer.details["tokens"][-1]
    assert (answer.finish_reason, last["special"]) == ("eos_token", True)
    assert answer.details["generated_tokens"] == len(answer.ids)
    assert last["text"] not in answer.text
    oracle.assert_greedy(prompt, answer.ids)
    oracle.assert_logprobs(prompt, answer.ids, answer.logprobs)

    # As in TGI, the length wins a tie with it. It is an ordinary token when it is ignored.
    tied = backend.generate(prompt, len(answer.ids))
    assert (tied.text, tied.finish_reason) == (answer.text, "length")
    longer = backend.generate(prompt, len(answer.ids) + 1, ignore_eos=True)
    assert (longer.ids[:-1], longer.finish_reason) == (answer.ids, "length")


@pytest.mark.parametrize("stops", [[], [500], [500, 501]], ids=["eos", "second", "third"])
def test_any_stop_token_ends_the_answer_at_once_or_just_after_the_minimum(backend, oracle, stops):
    token = stops[-1] if stops else oracle.tokenizer.eos_token_id
    options = {"stop_token_ids": stops, "logit_bias": {token: 100}}
    for minimum in (0, 2):
        answer = backend.complete(FERRY, 6, min_tokens=minimum, **options)
        assert answer["choices"][0]["finish_reason"] == "stop"
        assert answer["usage"]["completion_tokens"] == minimum + 1


def test_a_stop_string_matches_inside_a_token_and_never_leaks(backend):
    text = backend.complete(FERRY, 6)["choices"][0]["text"]
    stop = text[-4:-1]
    options = {"prompt": FERRY, "max_tokens": 500, "temperature": 0, "stop": [stop]}
    *chunks, last = backend.events(
        "/v1/completions", stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert last["choices"] == [] and last["usage"]["completion_tokens"] <= 6
    backend.idle()


def test_alternatives_are_right_or_refused(backend, oracle):
    body = {"inputs": FERRY, "parameters": {"top_n_tokens": 3}}
    if backend.honours("max_top_n", "/generate", "top_n_tokens", **body):
        answer = backend.generate(FERRY, 2, top_n_tokens=3)
        rows = oracle.logits(FERRY, answer.ids).log_softmax(-1)
        for row, top in zip(rows, answer.details["top_tokens"], strict=True):
            expected = pytest.approx(row.topk(3).values.tolist(), abs=oracle.tolerance)
            assert [token["logprob"] for token in top] == expected


@with_setups(Default, ScoringEngine)
def test_prompt_log_probabilities_are_right_or_refused(backend, oracle):
    assert backend.can["prompt_logprobs"] or not isinstance(backend.setup, ScoringEngine)
    body = {"inputs": FERRY, "parameters": {"decoder_input_details": True}}
    if backend.honours("prompt_logprobs", "/generate", "decoder_input_details", **body):
        prefill = backend.generate(FERRY, 1, decoder_input_details=True).details["prefill"]
        assert [token["id"] for token in prefill] == oracle.encode(FERRY)
        known = len(oracle.encode("The"))
        ids, logprobs = ([token[key] for token in prefill[known:]] for key in ("id", "logprob"))
        oracle.assert_logprobs("The", ids, logprobs)


@with_setups(Default, ScoringEngine)
def test_a_prompts_alternatives_are_right_or_refused(backend, oracle):
    # With a minimum and two stop tokens, TensorRT-LLM's answer has two segments.
    options = {"min_tokens": 1, "stop_token_ids": [7], "prompt_logprobs": 2}
    body = {"prompt": FERRY, **options}
    if backend.honours("prompt_logprobs", "/v1/completions", "prompt_logprobs", **body):
        given = backend.complete(FERRY, 3, **options)["choices"][0]["prompt_logprobs"]
        known = len(oracle.encode("The"))
        ids = oracle.encode(FERRY)[known:]
        assert given[0] is None
        rows = oracle.logits("The", ids).log_softmax(-1)
        for row, own, entry in zip(rows, ids, given[known:], strict=True):
            scores = {int(id): one["logprob"] for id, one in entry.items()}
            expected = {id: float(row[id]) for id in {own, *scores}}
            assert scores == pytest.approx(expected, abs=oracle.tolerance)
            likeliest = sorted(scores.values(), reverse=True)[:2]
            assert likeliest == pytest.approx(row.topk(2).values.tolist(), abs=oracle.tolerance)
