"""The SDK's types are dataclasses that also answer to pydantic's methods."""

import dataclasses
import json
import warnings
from types import MappingProxyType

import pytest

from tgi_trtllm_client._serialization import decode, encode
from tgi_trtllm_client.types import (
    ChoiceDeltaToolCall,
    Grammar,
    GrammarType,
    Message,
    StreamResponse,
    Tool,
)

TOKEN = {"id": 1, "text": "é", "logprob": None, "special": False}
DETAILS = {"finish_reason": "length", "generated_tokens": 1, "seed": None, "input_length": 2}
EVENT = {"token": TOKEN, "top_tokens": None, "generated_text": "é", "details": DETAILS}
WITHOUT_NULLS = {
    "token": {"id": 1, "text": "é", "special": False},
    "generated_text": "é",
    "details": {"finish_reason": "length", "generated_tokens": 1, "input_length": 2},
}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, EVENT),
        ({"mode": "json", "by_alias": True}, EVENT),
        ({"exclude_none": True}, WITHOUT_NULLS),
        ({"exclude_defaults": True}, WITHOUT_NULLS),
        ({"exclude_unset": True}, WITHOUT_NULLS),
        ({"include": {"token": {"id"}}}, {"token": {"id": 1}}),
        ({"exclude": {"token", "details"}}, {"top_tokens": None, "generated_text": "é"}),
    ],
)
def test_dumps_take_pydantics_options(options, expected):
    event = decode(StreamResponse, EVENT)
    assert event.model_dump(**options) == event.dict(**options) == expected
    assert event.model_dump_json(**options) == event.json(**options) == json.dumps(expected)


def test_they_are_dataclasses():
    event = decode(StreamResponse, EVENT)
    assert dataclasses.asdict(event) == EVENT
    changed = dataclasses.replace(event, generated_text="x")
    assert changed.model_dump() == EVENT | {"generated_text": "x"}
    assert changed != event == decode(StreamResponse, EVENT)


def test_what_a_request_holds_is_for_the_server_to_judge():
    parts = [{"type": "text", "text": "Hi"}]
    message = Message(role="user", content=parts)
    assert message.content is parts
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert message.model_dump(exclude_none=True) == {"role": "user", "content": parts}


def test_a_request_drops_unset_fields_and_keeps_the_callers_nulls():
    schema = {"default": None}
    body = {
        "messages": (Message(role="user", content="Hi"),),
        "tools": [Tool(function=MappingProxyType(schema))],
        "grammar": Grammar(type=GrammarType.Json, value=schema),
        "logit_bias": {5: -1.5},
        "user": None,
    }
    assert json.loads(json.dumps(encode(body))) == {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": schema}],
        "grammar": {"type": "json", "value": schema},
        "logit_bias": {"5": -1.5},
        "user": None,
    }


def test_records_inside_records_drop_their_unset_fields():
    message = Message(role="assistant", tool_calls=[ChoiceDeltaToolCall(index=0)])
    assert encode(message) == {
        "role": "assistant",
        "tool_calls": [{"index": 0, "function": {"arguments": ""}}],
    }


def test_a_callers_subclass_keeps_its_fields():
    @dataclasses.dataclass(kw_only=True)
    class Cached(Message):
        cache_control: object = None

    message = Cached(role="user", cache_control={"ttl": None})
    assert encode(message) == {"role": "user", "cache_control": {"ttl": None}}
    assert message.model_dump() == dataclasses.asdict(message)
