"""Structured output is enforced, or refused before it can harm anyone."""

import json
import re
from functools import partial

import jsonschema

from tests.conformance.client import at_once

RIPE = {
    "type": "object",
    "properties": {"ripe": {"type": "boolean"}},
    "required": ["ripe"],
    "additionalProperties": False,
}
# Each is beyond at least one of the grammar engines.
HARD = [
    {"type": "regex", "value": r"\p{Lu}{2}"},
    {"type": "regex", "value": "(?i)no"},
    {"type": "json", "value": {"type": "integer", "minimum": 0.5, "maximum": 9}},
    {"type": "json", "value": {"type": "integer", "multipleOf": 7, "minimum": 1, "maximum": 9}},
    {"type": "json", "value": {"type": "object", "properties": {"a": False}, "maxProperties": 0}},
]


def test_a_response_format_needs_no_start_up_flag(backend):
    form = {"type": "json_schema", "json_schema": {"name": "fruit", "schema": RIPE}}
    choice = backend.chat("Is a yellow banana ripe? Answer in JSON.", 40, response_format=form)
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), RIPE)


def test_a_regex_holds_under_sampling_and_ends_with_eos(backend):
    pattern = r"[A-Z]{2}-\d\d"
    grammar = {"type": "regex", "value": pattern}
    answer = backend.generate("The code is ", 12, grammar=grammar, temperature=2.0, do_sample=True)
    assert re.fullmatch(pattern, answer.text) and answer.finish_reason == "eos_token"


def test_a_schema_that_neither_grammar_engine_takes_as_it_is(backend):
    age = {"type": "integer", "minimum": 5, "maximum": 120, "not": {"minimum": 7, "maximum": 118}}
    schema = {"properties": {"age": age}, "required": ["age"]}
    answer = backend.generate("Age: ", 20, grammar={"type": "json", "value": schema})
    assert json.loads(answer.text) in [{"age": age} for age in (5, 6, 119, 120)]


def test_a_required_tool_is_really_called(backend):
    tools = [{"type": "function", "function": {"name": "mark", "parameters": RIPE}}]
    choice = backend.chat(
        "Good morning", 64, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    [call] = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "mark")
    jsonschema.validate(json.loads(call["function"]["arguments"]), RIPE)


def test_a_grammar_is_enforced_or_refused_and_its_neighbour_is_untouched(backend, oracle):
    def ask(grammar):
        parameters = {"grammar": grammar, "max_new_tokens": 8, "details": True}
        return backend.http.post("/generate", json={"inputs": "Say: ", "parameters": parameters})

    invalid = {"type": "json", "value": {"type": "wholenumber"}}
    neighbour, refused, *responses = at_once(
        partial(backend.generate, "The ferry leaves at", 8),
        *(partial(ask, grammar) for grammar in [invalid, *HARD]),
    )
    oracle.assert_greedy("The ferry leaves at", neighbour.ids)
    assert refused.status_code == 422 and "wholenumber" in refused.text
    for grammar, response in zip(HARD, responses, strict=True):
        if response.status_code != 200:
            assert response.status_code == 422 and "grammar" in response.text, response.text
        elif grammar["type"] == "json":
            jsonschema.validate(json.loads(response.json()["generated_text"]), grammar["value"])
        else:
            text = response.json()["generated_text"]
            assert text.lower() == "no" or (len(text) == 2 and text.isupper())
