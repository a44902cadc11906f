"""A format is enforced, or refused before any work."""

import json
import re

import pytest

from tests.api.routes import on_every_route

FRUIT = {
    "type": "object",
    "properties": {"ripe": {"type": "boolean"}},
    "required": ["ripe"],
    "additionalProperties": False,
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "p", "schema": schema}}


@on_every_route
def test_the_answer_fits_the_schema(server, route):
    answer = route.ask(server, "Good morning", response_format=schema_format(FRUIT), max_tokens=40)
    assert json.loads(answer.text) in ({"ripe": True}, {"ripe": False})
    assert answer.finish_reason == route.reason("eos_token")


@on_every_route
def test_the_answer_fits_the_regex(server, route):
    regex = r"[0-9]{2}-(red|blue)"
    answer = route.ask(server, "Good morning", response_format={"type": "regex", "value": regex})
    assert re.fullmatch(regex, answer.text)


@on_every_route
@pytest.mark.parametrize(
    ("format", "cause"),
    [
        (schema_format({"type": "wholenumber"}), "wholenumber"),
        ({"type": "regex", "value": "(unclosed"}, "unclosed"),
        ({"type": "yaml"}, "yaml"),
    ],
    ids=["schema", "regex", "type"],
)
def test_a_format_that_cannot_be_enforced_is_refused(server, route, format, cause):
    response = route.post(server, "Good morning", response_format=format)
    assert response.status_code == (422 if route.is_tgi else 400)
    assert ("grammar" if route.is_tgi else "response_format") in response.text
    assert cause in response.text


def test_a_choice_is_taken_literally(server):
    choices = ["(a.|[$^{+?*\\-#", "(b.|[$^{+?*\\-#"]
    body = {"prompt": "Pick:", "guided_choice": choices, "temperature": 0}
    assert server.http.post("/v1/completions", json=body).json()["choices"][0]["text"] in choices
