"""vLLM's routes and fields, against transformers."""

import pytest
import torch

PROMPT = "My name is Olivier and I"
MESSAGES = [{"role": "user", "content": "Name a river, 鲸."}]


def post(server, path, **body):
    return server.http.post(path, json=body).raise_for_status().json()


def test_tokenize_and_detokenize(synthetic_server, reference):
    tokenizer = reference.tokenizer
    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    for body, ids in [
        ({"prompt": PROMPT}, tokenizer.encode(PROMPT)),
        ({"messages": MESSAGES}, chat),
    ]:
        answer = post(synthetic_server, "/tokenize", **body, return_token_strs=True)
        assert (answer["tokens"], answer["count"]) == (ids, len(ids))
        assert answer["token_strs"] == tokenizer.convert_ids_to_tokens(ids)
        assert post(synthetic_server, "/detokenize", tokens=ids) == {
            "prompt": tokenizer.decode(ids)
        }


def test_prompt_logprobs(server, reference):
    ids = reference.tokenizer.encode(PROMPT)
    answer = post(server, "/v1/completions", prompt=PROMPT, max_tokens=1, prompt_logprobs=2)
    first, *positions = answer["choices"][0]["prompt_logprobs"]
    assert first is None
    rows = reference.logprobs(ids)[:-1]
    for id, position, row in zip(ids[1:], positions, rows, strict=True):
        likeliest = row.topk(2).indices.tolist()
        assert list(map(int, position)) == list(dict.fromkeys([id, *likeliest]))
        assert [position[str(id)]["rank"] for id in likeliest] == [1, 2]
        for key, entry in position.items():
            assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-3)
            assert entry["decoded_token"] == reference.tokenizer.decode(int(key))


def test_bad_words(server, reference):
    """Unhindered, the model goes on with " am a 25"."""
    ids = reference.tokenizer.encode(PROMPT)
    banned = reference.tokenizer(["am a", " am a"]).input_ids
    options = {"do_sample": False, "max_new_tokens": 4, "bad_words_ids": banned}
    expected = reference.model.generate(torch.tensor([ids]), **options)[0, len(ids) :]
    options = {"temperature": 0, "max_tokens": 4, "bad_words": ["am a"]}
    text = post(server, "/v1/completions", prompt=PROMPT, **options)["choices"][0]["text"]
    assert text == reference.tokenizer.decode(expected)
    assert text.startswith(" am ") and not text.startswith(" am a ")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/v1/embeddings", "/embeddings"),
        ("/v1/chat/completions/batch", "/chat/completions/batch"),
        ("/v1/responses/resp_1/cancel", "/cancel"),
        ("/tokenizer_info", "/tokenizer_info"),
    ],
)
def test_a_route_that_only_vllm_has_is_refused_by_name(synthetic_server, path, name):
    response = synthetic_server.http.post(path, json={})
    assert response.status_code == 404 and f"`{name}` is not supported. " in response.text
