"""Tool calls and reasoning, through OpenAI's client."""

import json

import jsonschema
import openai
import pytest

from tests.api.chat_servers import BOOK, FIND_BOOK, SCRIPT, SCRIPTED_ARGUMENTS

TREE = {
    "$id": "urn:example:tree",
    "type": "object",
    "properties": {"title": {"$ref": "#/$defs/Kind"}, "next": {"$ref": "#"}},
    "required": ["title"],
    "$defs": {"Kind": {"enum": ["oak", "elm"]}},
}
# Its definition has the same name as the tree's, and another meaning.
LAMP = {
    "type": "object",
    "properties": {"default": {"$ref": "#/$defs/Kind"}},
    "required": ["default"],
    "additionalProperties": False,
    "$defs": {"Kind": {"type": "boolean"}},
}
FUNCTIONS = [
    FIND_BOOK,
    {"name": "plant", "parameters": TREE},
    {"name": "switch", "parameters": LAMP},
    {"name": "now"},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
SCHEMAS = {function["name"]: function.get("parameters", {"const": {}}) for function in FUNCTIONS}


def completions(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0).chat.completions


def request(text, **options):
    messages = [{"role": "user", "content": text}]
    return {"model": "any", "messages": messages, "temperature": 0, "tools": TOOLS, **options}


def arguments_of(message):
    return [json.loads(call.function.arguments) for call in message.tool_calls]


def test_reasoning_text_and_calls_are_split_whole_and_streamed(scripted):
    whole = completions(scripted).create(**request(SCRIPT))
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    pieces = []
    for chunk in completions(scripted).create(**request(SCRIPT), stream=True):
        state.handle_chunk(chunk)
        pieces += chunk.choices[0].delta.tool_calls or []
    for answer in (whole, state.get_final_completion()):
        message = answer.choices[0].message
        assert (message.reasoning, message.content) == ("Two books.", "Looking.")
        assert arguments_of(message) == SCRIPTED_ARGUMENTS
        assert len({call.id for call in message.tool_calls}) == 2
        assert answer.choices[0].finish_reason == "tool_calls"
    thought = scripted.tokenizer.encode("<think>\nTwo books.\n")
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(thought)

    first, *later = (piece for piece in pieces if piece.index == 0)
    assert (first.type, first.function.name, first.id[:5]) == ("function", "find_book", "call_")
    assert len(later) > 1
    assert all(piece.id is None and piece.function.name is None for piece in later)


def test_a_call_cut_short_ends_with_length(scripted):
    tokens = len(scripted.tokenizer.encode(SCRIPT[: SCRIPT.index("Emma")]))
    (choice,) = completions(scripted).create(**request(SCRIPT, max_tokens=tokens)).choices
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments == '{"title": "'


@pytest.mark.parametrize(("stop", "reason"), [("Emma", "stop"), ("\n</tool_call>", "tool_calls")])
def test_a_call_cut_by_a_stop_string_is_not_claimed(scripted, stop, reason):
    (choice,) = completions(scripted).create(**request(SCRIPT, stop=stop)).choices
    assert choice.finish_reason == reason


def test_options_that_limit_calls(scripted):
    create = completions(scripted).create
    (one,) = create(**request(SCRIPT, parallel_tool_calls=False)).choices
    assert arguments_of(one.message) == SCRIPTED_ARGUMENTS[:1]
    (none,) = create(**request(SCRIPT, tool_choice="none")).choices
    assert (none.message.tool_calls, none.finish_reason) == (None, "stop")


def test_required_gives_a_real_call(server):
    options = {"tools": TOOLS[:1], "tool_choice": "required", "max_tokens": 80}
    (choice,) = completions(server).create(**request("Good morning", **options)).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    for arguments in arguments_of(choice.message):
        jsonschema.validate(arguments, BOOK)


def test_a_strict_tool_is_held_to_its_schema_under_auto(server):
    # Earlier turns teach the small model to call, with a title that the schema does not allow.
    function = {"name": "find_book", "arguments": '{"title": "Dune"}'}
    question = {"role": "user", "content": "Find Dune."}
    call = {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]}
    options = request("", max_tokens=120) | {"messages": [question, call] * 2 + [question]}
    titles = {}
    for strict in (False, True):
        options["tools"] = [{"type": "function", "function": FIND_BOOK | {"strict": strict}}]
        (choice,) = completions(server).create(**options).choices
        assert choice.finish_reason == "tool_calls"
        titles[strict] = arguments_of(choice.message)[0]["title"]
    assert titles[False] == "Dune"
    assert titles[True] in BOOK["properties"]["title"]["enum"]


@pytest.mark.parametrize("name", ["plant", "switch", "now"])
def test_a_named_tool_is_called_with_its_own_definitions(server, name):
    named = {"type": "function", "function": {"name": name}}
    # The model would nest trees for ever, so it is urged to close each object when it may.
    (brace,) = server.http.post("/tokenize", json={"inputs": '"}'}).json()
    options = {"tool_choice": named, "max_tokens": 60, "logit_bias": {brace["id"]: 50}}
    (choice,) = completions(server).create(**request("Good morning", **options)).choices
    assert choice.finish_reason == "tool_calls"
    assert [call.function.name for call in choice.message.tool_calls] == [name]
    jsonschema.validate(arguments_of(choice.message)[0], SCHEMAS[name])


def test_tools_and_a_response_schema_give_either_a_call_or_that_answer(server):
    response_format = {"type": "json_schema", "json_schema": {"name": "lamp", "schema": LAMP}}
    options = request("Hi", tools=TOOLS[:1], response_format=response_format, max_tokens=60)
    for word, calls in [("name", True), ("default", False)]:
        (token,) = server.http.post("/tokenize", json={"inputs": word}).json()
        (choice,) = completions(server).create(**options, logit_bias={token["id"]: 30}).choices
        if calls:
            jsonschema.validate(arguments_of(choice.message)[0], BOOK)
        else:
            jsonschema.validate(json.loads(choice.message.content), LAMP)


WRONG_TYPE = {"name": "f", "parameters": {"properties": {"a": {"type": "wholenumber"}}}}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"tools": [], "tool_choice": "required"}, "`tools` is empty"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "absent"),
        ({"tools": TOOLS[:1] * 2}, "two tools"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "now"}}]}, "function_call"),
        (
            {"tools": [{"type": "function", "function": WRONG_TYPE}], "tool_choice": "required"},
            "wholenumber",
        ),
    ],
)
def test_tools_that_cannot_work_are_refused(server, options, reason):
    with pytest.raises(openai.BadRequestError, match=reason):
        completions(server).create(**request("Hi", **options))
