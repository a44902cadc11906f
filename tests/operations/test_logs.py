"""JSON logs and request ids."""

import json
import re

import pytest

from tests.operations.clients import metrics
from tests.operations.routes import CHAT_STREAM, GENERATE


def line_of(server, request_id):
    return json.loads(server.wait_for_log(f'(?m)^.*"request_id":"{request_id}".*$')[0])


def test_every_line_is_json_from_python_and_from_rust(scripted):
    lines = [json.loads(line) for line in scripted.log.splitlines()]
    assert all({"timestamp", "level", "message"} <= line.keys() for line in lines)
    messages = "\n".join(line["message"] for line in lines)
    assert "Using the synthetic backend" in messages and "Listening on" in messages
    assert messages.count("Retrying a download") == messages.count("Ignoring a setting") == 1


def test_a_request_has_one_line_under_the_id_that_its_client_gave(scripted):
    body, headers = CHAT_STREAM.body(5, n=2), {"x-request-id": "order-66"}
    # Large enough to be handled on other threads.
    content = json.dumps(body).ljust(100_000)
    response = scripted.http.post(CHAT_STREAM.path, content=content, headers=headers)
    assert response.headers["x-request-id"] == "order-66"
    line = line_of(scripted, "order-66")
    expected = {
        "route": CHAT_STREAM.path,
        "outcome": "length",
        "sequences": 2,
        "generated_tokens": 10,
    }
    assert {name: line[name] for name in expected} == expected
    assert 0 < line["first_token_ms"] < line["total_ms"]
    assert scripted.log.count("order-66") == 1


@pytest.mark.parametrize("given", [None, "", 'a" level="ERROR', "a" * 129])
def test_a_missing_or_unsafe_id_is_replaced(scripted, given):
    headers = {} if given is None else {"x-request-id": given}
    response = scripted.http.post(GENERATE.path, json=GENERATE.body(1, top_p=7), headers=headers)
    request_id = response.headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", request_id)
    assert line_of(scripted, request_id)["outcome"] == "validation"


IMAGE = {"type": "image_url", "image_url": {"url": "data:,Rosebud"}}


@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
        ("/v1/completions", {"prompt": "Rosebud", "top_p": 7}, "`top_p` must"),
        ("/v1/messages", {"messages": "Rosebud"}, "`messages` is wrong"),
        ("/v1/responses", {"input": "Rosebud", "background": True}, "`background`"),
        ("/v2/models/ensemble/generate", ["Rosebud"], "JSON object"),
        ("/generate_stream", {"inputs": "One", "parameters": {"seed": "Rosebud"}}, "seed"),
        ("/v1/messages/count_tokens", {"messages": "Rosebud"}, "`messages` is wrong"),
    ],
)
def test_a_refusal_is_logged_without_its_text_and_counted(scripted, path, body, reason):
    before = metrics(scripted)
    request_id = scripted.http.post(path, json=body).headers["x-request-id"]
    line = line_of(scripted, request_id)
    assert line["outcome"] == "validation" and reason in line["reason"]
    assert scripted.log.count(request_id) == 1 and "Rosebud" not in scripted.log
    after, generating = metrics(scripted), "count_tokens" not in path
    for name in ("tgi_request_count", 'tgi_request_failure{err="validation"}'):
        assert after[name] - before[name] == generating
