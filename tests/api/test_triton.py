"""Triton's generate extension."""

import json

import pytest

MODEL = "/v2/models/ensemble"
PROMPT = "My name is Olivier and I"


def generate(server, **body):
    response = server.http.post(f"{MODEL}/generate", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def events(server, **body):
    lines = server.http.post(f"{MODEL}/generate_stream", json=body).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line]


def test_what_llm_engine_sends_gives_the_completion_with_its_log_probabilities(server, reference):
    expected = reference.greedy(PROMPT, 5)
    body = {
        "text_input": PROMPT,
        "max_tokens": 5,
        "temperature": 0,
        "stop_words": "",
        "bad_words": "",
    }
    whole, stream = generate(server, **body), events(server, **body, stream=True)
    assert whole["text_output"] == "".join(e["text_output"] for e in stream) == expected.text
    assert "token_ids" not in whole
    streamed_logprobs = [logprob for event in stream for logprob in event["output_log_probs"]]
    for logprobs in (whole["output_log_probs"], streamed_logprobs):
        assert logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert [event["finish_reason"] for event in stream] == [None] * 4 + ["length"]
    for last in (whole, stream[-1]):
        assert last["cum_log_probs"] == pytest.approx(sum(expected.logprobs), abs=1e-2)
        assert last["num_input_tokens"] == len(reference.tokenizer.encode(PROMPT))
        assert (last["num_output_tokens"], last["finish_reason"]) == (5, "length")


def test_it_is_greedy_until_sampling_is_asked_for(server):
    def texts(**options):
        body = {"text_input": "A boat named", "max_tokens": 3, **options}
        return {generate(server, **body, random_seed=seed)["text_output"] for seed in range(3)}

    assert len(texts(top_k=0, top_p=0.0, temperature=1.0)) == 1
    assert len(texts(top_k=100)) > 1


def test_fields_may_be_nested_or_wrapped_and_need_no_content_type(synthetic_server):
    body = {"id": "7", "text_input": ["a b c"], "parameters": {"max_tokens": [[2]], "pad_id": 0}}
    path = "/v2/models/tensorrt_llm_bls/versions/3/generate"
    answer = synthetic_server.http.post(path, content=json.dumps(body)).json()
    named = [answer[key] for key in ("model_name", "model_version", "id", "text_output")]
    assert named == ["tensorrt_llm_bls", "3", "7", "a b"]


@pytest.mark.parametrize("stop_words", ["harb", ["", "zzz", "harb"]])
def test_stop_words_end_the_text_before_them(synthetic_server, stop_words):
    body = {"text_input": "In the harbour", "max_tokens": 9, "stop_words": stop_words}
    for answer in ([generate(synthetic_server, **body)], events(synthetic_server, **body)):
        assert "".join(event["text_output"] for event in answer) == "In the "
        assert answer[-1]["finish_reason"] == "stop"


def test_end_id(synthetic_server):
    body = {"text_input": "a b<|im_end|>", "max_tokens": 4}
    second = synthetic_server.http.post("/tokenize", json={"inputs": "a b"}).json()[1]["id"]
    texts = [
        generate(synthetic_server, **body, end_id=id)["text_output"] for id in (None, second, -1)
    ]
    assert texts == ["a b", "a", "a ba"]


def test_the_prompt_is_repeated_only_on_request(synthetic_server):
    body = {"text_input": "a b.", "max_tokens": 2, "exclude_input_in_output": False}
    (event,) = events(synthetic_server, **body, stream=False)
    assert generate(synthetic_server, **body)["text_output"] == event["text_output"] == "a b.a b"


def test_several_sequences_in_a_stream(synthetic_server):
    stream = events(synthetic_server, text_input="a b", max_tokens=2, num_return_sequences=2)
    for index in (0, 1):
        own = [e for e in stream if e["sequence_index"] == index]
        assert [(e["text_output"], e["num_output_tokens"]) for e in own] == [("a", 1), (" b", 2)]


def test_guided_decoding(server):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "(oak|elm)"}
    assert generate(server, text_input="A tree:", **guide)["text_output"] in ("oak", "elm")


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    "fields",
    [
        {"text_input": None},
        {"text_input": ""},
        {"max_tokens": "many"},
        {"bad_words": [" "]},
        {"beam_width": 2},
        {"return_generation_logits": True},
        {"guided_decoding_guide_type": "ebnf_grammar"},
    ],
)
def test_refusals_name_their_field(synthetic_server, route, fields):
    response = synthetic_server.http.post(f"{MODEL}/{route}", json={"text_input": "a", **fields})
    assert response.status_code == 400
    assert next(iter(fields)) in response.json()["error"]


@pytest.mark.parametrize(
    "path",
    ["/v2", "/v2/health/live", "/v2/health/ready", f"{MODEL}/ready", f"{MODEL}/versions/1/ready"],
)
def test_probes(synthetic_server, path):
    assert synthetic_server.http.get(path).status_code == 200
