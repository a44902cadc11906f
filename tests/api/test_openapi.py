"""The OpenAPI description is complete and true, and its page needs no network."""

import re

import jsonschema
import pytest

from tests.api.routes import events, whole

TGI = {"inputs": "One", "parameters": {"max_new_tokens": 2, "details": True, "top_n_tokens": 1}}
BEST_OF = {"max_new_tokens": 1, "best_of": 2, "do_sample": True, "decoder_input_details": True}
CHAT = {"messages": [{"role": "user", "content": "One"}], "max_tokens": 2, "logprobs": True}
COMPLETION = {"prompt": [[5, 600]], "max_tokens": 2, "logprobs": 1, "echo": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def api(synthetic_server):
    return whole(synthetic_server.http.get("/api-doc/openapi.json"))


def test_every_reference_resolves(synthetic_server, api):
    text = synthetic_server.http.get("/api-doc/openapi.json").text
    referred = set(re.findall(r'"#/components/schemas/([^"]+)"', text))
    assert "ChatRequest" in referred
    assert referred <= set(api["components"]["schemas"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/generate", TGI),
        ("/generate", {"inputs": "One", "parameters": BEST_OF}),
        ("/generate", {"inputs": ""}),
        ("/generate_stream", TGI),
        ("/", TGI),
        ("/tokenize", TGI),
        ("/tokenize", CHAT | {"return_token_strs": True}),
        ("/detokenize", {"tokens": [1, 2]}),
        ("/chat_tokenize", CHAT),
        ("/v1/chat/completions", CHAT | {"prompt_logprobs": 1}),
        ("/v1/chat/completions", CHAT | {"top_logprobs": 1, "return_token_ids": True}),
        ("/v1/chat/completions", CHAT | STREAM),
        ("/v1/chat/completions", CHAT | {"n": 0}),
        ("/v1/completions", COMPLETION),
        ("/v1/completions", COMPLETION | STREAM),
        ("/v1/models", None),
        ("/info", None),
    ],
)
def test_requests_and_responses_fit_their_schemas(synthetic_server, api, path, body):
    def check(value, described):
        schema = described["schema"] | {"components": api["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    method = "post" if body else "get"
    operation = api["paths"][path][method]
    if body:
        check(body, operation["requestBody"]["content"]["application/json"])
    response = synthetic_server.http.request(method, path, json=body)
    kind = response.headers["content-type"].partition(";")[0]
    described = operation["responses"]["200" if response.is_success else "default"]["content"][kind]
    for value in events(response) if kind == "text/event-stream" else [response.json()]:
        check(value, described)


def test_the_page_loads_everything_from_the_server(synthetic_server):
    page = synthetic_server.http.get("/docs", follow_redirects=True)
    links = re.findall(r'(?:src|href)="([^"]+)"', page.text)
    assert any(link.endswith(".js") for link in links)
    for link in links:
        assert "//" not in link
        assert synthetic_server.http.get(page.url.join(link)).status_code == 200
    settings = synthetic_server.http.get("/docs/swagger-initializer.js").text
    assert "/api-doc/openapi.json" in settings
    assert '"validatorUrl": "none"' in settings
