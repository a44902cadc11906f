"""A job's sampling defaults mean the same on every route of OpenAI's batch format."""

from dataclasses import fields

import pytest

from tests.offline.jobs import read_jsonl, run_job, write_jsonl
from tgi_trtllm import SamplingParams, UserError
from tgi_trtllm._batch.defaults import CHAT, COMPLETIONS, RESPONSES, RouteDefaults
from tgi_trtllm._options import RuntimeOptions

BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "one"}]},
    COMPLETIONS: {"prompt": "one"},
    RESPONSES: {"input": "one"},
}


@pytest.fixture
def answer(tmp_path, default_model):
    """Gives the line that each route's request gets."""

    def answer(own=None, **defaults):
        lines = [
            {"url": url, "body": body | (own or {}).get(url, {})} for url, body in BODIES.items()
        ]
        options = RuntimeOptions.of(
            default_model, backend="embedded", device="cpu", max_total_tokens=128
        )
        source, target = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
        run_job(source, target, options=options, overwrite=True, **defaults)
        return read_jsonl(target)

    return answer


def texts(lines):
    assert [line["error"] for line in lines] == [None] * 3
    chat, completion, response = (line["response"]["body"] for line in lines)
    return [
        chat["choices"][0]["message"]["content"],
        completion["choices"][0]["text"],
        response["output"][0]["content"][0]["text"],
    ]


def test_log_probabilities_are_given_or_refused_by_name(answer):
    chat, completion, response = answer(logprobs=2, temperature=0)
    positions = chat["response"]["body"]["choices"][0]["logprobs"]["content"]
    assert {len(position["top_logprobs"]) for position in positions} == {2}
    positions = completion["response"]["body"]["choices"][0]["logprobs"]["top_logprobs"]
    assert set(map(len, positions)) == {2}
    assert "/v1/responses has no `logprobs`" in response["error"]["message"]


def test_a_schema_binds_every_route(answer):
    format = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 71}}}
    assert texts(answer(response_format=format, max_tokens=9)) == ["71"] * 3


def test_a_rows_own_constraint_replaces_the_default_in_any_spelling(answer):
    own = {
        CHAT: {"guided_choice": ["x"]},
        COMPLETIONS: {"structured_outputs": {"regex": "y"}},
        RESPONSES: {"text": {"format": {"type": "regex", "value": "z"}}},
    }
    assert texts(answer(own, response_format={"type": "json_object"})) == ["x", "y", "z"]


def test_what_asks_for_nothing_suits_every_route():
    idle = {"n": 1, "logprobs": False, "prompt_logprobs": False, "skip_special_tokens": True}
    for route, body in BODIES.items():
        assert RouteDefaults(idle).apply(route, body) == body | {"n": 1}


def test_structured_outputs_bind_every_route(answer):
    assert texts(answer(structured_outputs={"choice": ["q.q"]}, max_tokens=9)) == ["q.q"] * 3


@pytest.mark.parametrize(
    ("route", "schema"),
    [(CHAT, "ChatRequest"), (COMPLETIONS, "CompletionRequest"), (RESPONSES, "ResponsesRequest")],
)
def test_no_default_is_sent_to_a_route_that_would_ignore_it(synthetic_server, route, schema):
    schemas = synthetic_server.http.get("/api-doc/openapi.json").json()["components"]["schemas"]
    for field in fields(SamplingParams):
        try:
            body = RouteDefaults({field.name: 2}).apply(route, {})
        except UserError as refusal:
            assert f"`{field.name}`" in str(refusal)
        else:
            assert body and body.keys() <= schemas[schema]["properties"].keys()
