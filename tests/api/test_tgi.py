"""TGI's routes and parameters, and huggingface_hub's client."""

import json
import random

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.api.routes import chat_prompt, events, whole
from tests.support.models import DEFAULT_MODEL

PROMPT = "My name is Olivier and I"
MESSAGES = [{"role": "user", "content": "Name a river."}]


def generate(server, inputs=PROMPT, **parameters):
    return whole(server.http.post("/generate", json={"inputs": inputs, "parameters": parameters}))


def test_details_give_the_prompt_and_the_rivals_as_transformers_scores_them(server, reference):
    details = generate(server, max_new_tokens=2, decoder_input_details=True, top_n_tokens=3)[
        "details"
    ]
    prompt_ids = reference.tokenizer(PROMPT).input_ids
    prefill, tokens = details["prefill"], details["tokens"]
    assert [token["id"] for token in prefill] == prompt_ids
    assert "".join(token["text"] for token in prefill) == PROMPT
    scores = reference.logprobs([*prompt_ids, tokens[0]["id"]])
    expected = [scores[at, id].item() for at, id in enumerate(prompt_ids[1:])]
    assert [token["logprob"] for token in prefill] == pytest.approx([None, *expected], abs=1e-3)
    for rivals, row in zip(details["top_tokens"], scores[-2:], strict=True):
        logprobs, ids = row.topk(3)
        assert [rival["id"] for rival in rivals] == ids.tolist()
        assert [rival["text"] for rival in rivals] == [reference.tokenizer.decode(id) for id in ids]
        assert [rival["logprob"] for rival in rivals] == pytest.approx(logprobs.tolist(), abs=1e-3)
    assert details["seed"] is None


def test_each_of_best_of_is_replayed_by_its_seed(server):
    options = {"max_new_tokens": 3, "temperature": 1.5, "details": True}
    answer = generate(server, best_of=2, **options)
    [loser] = answer["details"]["best_of_sequences"]
    for text, details in (
        (answer["generated_text"], answer["details"]),
        (loser["generated_text"], loser),
    ):
        assert generate(server, seed=details["seed"], **options)["generated_text"] == text


def test_truncate_keeps_the_end_and_full_text_the_whole_prompt(synthetic_server):
    options = {"truncate": 2, "max_new_tokens": 3, "return_full_text": True}
    assert generate(synthetic_server, **options)["generated_text"] == PROMPT + " and I and"


@pytest.mark.parametrize("path", ["/", "/invocations"])
def test_the_inference_api_routes_echo_the_prompt_in_an_array(synthetic_server, path):
    body = {"inputs": "One two", "parameters": {"max_new_tokens": 1}}
    assert whole(synthetic_server.http.post(path, json=body)) == [{"generated_text": "One twoOne"}]
    [event] = events(synthetic_server.http.post(path, json=body | {"stream": True}))
    assert (event["token"]["text"], event["generated_text"]) == ("One", "One twoOne")


def test_invocations_takes_openai_bodies(synthetic_server):
    def invoke(**body):
        return synthetic_server.http.post("/invocations", json=body)

    assert whole(invoke(messages=MESSAGES, max_tokens=1))["object"] == "chat.completion"
    assert whole(invoke(prompt="One two", max_tokens=1))["choices"][0]["text"] == "One"
    assert invoke(prompt="One", top_p=2).json()["error"]["param"] == "top_p"
    assert invoke(text="One").status_code == 422


def test_nulls_unknown_fields_and_a_missing_content_type_pass(synthetic_server):
    schemas = whole(synthetic_server.http.get("/api-doc/openapi.json"))["components"]["schemas"]

    def nulls(name):
        return dict.fromkeys([*schemas[name]["properties"], "novel"]) | {"newer": {"x": [1]}}

    for path, body in {
        "/generate": {"inputs": "One", "parameters": nulls("Parameters") | {"max_new_tokens": 1}},
        "/v1/completions": nulls("CompletionRequest") | {"prompt": "One", "max_tokens": 1},
        "/v1/chat/completions": nulls("ChatRequest")
        | {"messages": [nulls("ChatMessage") | MESSAGES[0]], "max_tokens": 1},
    }.items():
        whole(synthetic_server.http.post(path, content=json.dumps(body)))


def test_headers_give_sizes_and_times(server):
    body = {"inputs": "Café au", "parameters": {"max_new_tokens": 2}}
    headers = server.http.post("/generate", json=body).headers
    assert (headers["x-compute-characters"], headers["x-generated-tokens"]) == ("7", "2")
    parts = [int(headers[f"x-{part}-time"]) for part in ("validation", "queue", "inference")]
    total = int(headers["x-total-time"])
    assert 0 < sum(parts) <= total <= sum(parts) + 3
    assert int(headers["x-time-per-token"]) == parts[2] // 2
    assert float(headers["x-compute-time"]) == pytest.approx(total / 1000, abs=0.002)
    headers = server.http.post("/generate_stream", json=body).headers
    assert (headers["x-compute-type"], headers["x-accel-buffering"]) == ("gpu+optimized", "no")


def test_tokenize_gives_ids_and_byte_offsets(synthetic_server, reference):
    text = "Café au lait<|im_end|>"
    tokens = whole(synthetic_server.http.post("/tokenize", json={"inputs": text}))
    assert [token["id"] for token in tokens] == reference.tokenizer(text).input_ids
    assert "".join(token["text"] for token in tokens) == text
    assert all(text.encode()[t["start"] : t["stop"]].decode() == t["text"] for t in tokens)


def test_a_long_text_has_the_tokens_that_transformers_gives_it(synthetic_server, reference):
    draw = random.Random(0)
    parts = ["the", "ferry's", "鲸鱼。", "2026", "...", " ", "\n\n", "<|im_end|>", "9" * 700]
    text = "".join(draw.choices(parts, [30] * (len(parts) - 1) + [1], k=60_000))
    tokens = whole(synthetic_server.http.post("/tokenize", json={"inputs": text}))
    assert [token["id"] for token in tokens] == reference.tokenizer(text).input_ids
    encoded = text.encode()
    assert all(encoded[t["start"] : t["stop"]].decode() == t["text"] for t in tokens)
    assert tokens[-1]["stop"] == len(encoded)


@pytest.mark.parametrize("content", ["Name a river.", [{"type": "text", "text": "Name a river."}]])
def test_a_chat_has_the_tokens_that_transformers_gives_it(synthetic_server, reference, content):
    body = {"messages": [{"role": "user", "content": content}]}
    answer = whole(synthetic_server.http.post("/chat_tokenize", json=body))
    assert answer["templated_text"] == chat_prompt(reference.tokenizer, "Name a river.")
    ids = reference.tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False
    )
    assert [token["id"] for token in answer["tokenize_response"]] == ids
    body |= {"max_tokens": 1, "return_token_ids": True}
    answer = whole(synthetic_server.http.post("/v1/chat/completions", json=body))
    assert answer["choices"][0]["prompt_token_ids"] == ids


def test_hub_client_generates_text(server):
    client = InferenceClient(server.url)
    options = {"max_new_tokens": 5, "return_full_text": False}
    assert client.text_generation(PROMPT, **options) == " am a 25"
    assert "".join(client.text_generation(PROMPT, stream=True, **options)) == " am a 25"
    details = client.text_generation(PROMPT, details=True, stop=[" a "], **options).details
    assert (details.finish_reason, details.generated_tokens) == ("stop_sequence", 3)
    for stream in False, True:
        with pytest.raises(ValidationError, match="top_p"):
            client.text_generation(PROMPT, top_p=2, stream=stream)


def test_hub_client_chats(server):
    client = InferenceClient(server.url)
    options = {"max_tokens": 4, "temperature": 0}
    answer = client.chat_completion(MESSAGES, **options)
    chunks = client.chat_completion(MESSAGES, stream=True, **options)
    assert (
        "".join(chunk.choices[0].delta.content for chunk in chunks)
        == answer.choices[0].message.content
    )
    format = {"type": "json_schema", "json_schema": {"name": "r", "schema": {"enum": ["Nile"]}}}
    answer = client.chat_completion(MESSAGES, response_format=format, temperature=0)
    assert json.loads(answer.choices[0].message.content) == "Nile"


def test_hub_client_reads_health_and_info(server, reference):
    client = InferenceClient(server.url, provider="hf-inference")
    assert client.health_check()
    info = client.get_endpoint_info()
    assert (info["model_id"], info["backend"]) == (DEFAULT_MODEL, "embedded")
    assert info["model_implementation"] == "native"
    assert info["vocab_size"] == reference.model.config.vocab_size
    assert info["max_input_tokens"] < info["max_total_tokens"]
    assert info["capabilities"]["grammar"]
    assert not info["capabilities"]["adapter"]


def test_a_long_answer_keeps_every_detail(synthetic_server):
    answer = generate(
        synthetic_server, "One two", max_new_tokens=3000, top_n_tokens=1, details=True
    )
    assert answer["generated_text"] == "One two" * 1500
    assert len(answer["details"]["tokens"]) == len(answer["details"]["top_tokens"]) == 3000
