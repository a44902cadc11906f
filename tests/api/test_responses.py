"""/v1/responses, through OpenAI's client."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.api.chat_servers import FIND_BOOK, HISTORY, SCRIPT, SCRIPTED_ARGUMENTS

TOOLS = [{"type": "function", **FIND_BOOK}]


def responses(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0).responses


def test_the_answer_and_its_counts_are_those_of_transformers(server, reference):
    chat = [HISTORY[0], {"role": "user", "content": "Name a river."}]
    ids = reference.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    options = {"instructions": "Be brief.", "input": "Name a river.", "max_output_tokens": 4}
    whole = responses(server).create(**options, temperature=0)
    *_, last = responses(server).create(**options, temperature=0, stream=True)
    assert last.type == "response.incomplete"
    for response in (whole, last.response):
        assert response.output_text == reference.greedy(ids, 4).text
        assert (response.usage.input_tokens, response.usage.output_tokens) == (len(ids), 4)
        assert response.status == response.output[0].status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"


def test_reasoning_text_and_calls_are_items(scripted):
    options = {"model": "any", "input": SCRIPT, "tools": TOOLS}
    with responses(scripted).stream(**options) as stream:
        streamed = stream.get_final_response()
    for response in (responses(scripted).create(**options), streamed):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Two books.", "Looking.")
        assert [json.loads(call.arguments) for call in calls] == SCRIPTED_ARGUMENTS
        assert len({item.id for item in response.output}) == 4
        assert response.status == "completed"


def test_the_tools_of_an_indented_body_come_back_on_one_line(scripted):
    body = json.dumps({"input": SCRIPT, "tools": TOOLS, "stream": True}, indent=2)
    lines = scripted.http.post("/v1/responses", content=body).text.splitlines()
    tools = json.loads(lines[1].removeprefix("data: "))["response"]["tools"]
    assert [tool["parameters"] for tool in tools] == [tool["parameters"] for tool in TOOLS]


def test_events_fit_the_clients_types_and_add_up(scripted):
    body = {"input": SCRIPT, "tools": TOOLS}
    Response.model_validate(scripted.http.post("/v1/responses", json=body).json())
    lines = scripted.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
    strictly = pydantic.TypeAdapter(ResponseStreamEvent).validate_json
    events = [strictly(line[6:]) for line in lines if line.startswith("data: ")]
    assert [line[7:] for line in lines if line.startswith("event: ")] == [e.type for e in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(kind, *, part):
        inner = [f"{kind}.delta", f"{kind}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [name for name, _ in itertools.groupby(e.type[9:] for e in events)] == [
        "created",
        "in_progress",
        *item("reasoning_text", part=True),
        *item("output_text", part=True),
        *item("function_call_arguments", part=False) * 2,
        "completed",
    ]
    for output in events[-1].response.output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == output.id]
        whole = output.arguments if output.type == "function_call" else output.content[0].text
        assert "".join(deltas) == whole


def test_a_tool_loop_reaches_the_template(scripted):
    length, echo = scripted.echo_of(HISTORY)
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Find Emma."}]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": "A book."}],
        },
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Looking."}],
        },
        {
            "type": "function_call",
            "call_id": "c1",
            "name": "find_book",
            "arguments": '{"title":"Emma"}',
        },
        {"type": "function_call_output", "call_id": "c1", "output": "Shelf 4"},
        HISTORY[-1],
    ]
    response = responses(scripted).create(
        instructions="Be brief.",
        input=items,
        max_output_tokens=length,
        extra_body={"ignore_eos": True},
    )
    assert (response.usage.input_tokens, response.output_text) == (length, echo)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "find_book"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "find_book"}],
        },
    ],
)
def test_a_forced_call(server, choice):
    tools = [{"type": "function", "name": "greet"}, *TOOLS]
    response = responses(server).create(
        input="Hi", tools=tools, tool_choice=choice, parallel_tool_calls=False, temperature=0
    )
    (call,) = response.output
    assert (call.name, list(json.loads(call.arguments))) == ("find_book", ["title"])


def test_structured_output(server):
    class Fruit(pydantic.BaseModel):
        ripe: bool

    response = responses(server).parse(input="Is it ripe?", text_format=Fruit, temperature=0)
    assert isinstance(response.output_parsed, Fruit)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format"),
    ],
)
def test_refusals_name_their_field(scripted, options, field):
    with pytest.raises(openai.BadRequestError) as raised:
        responses(scripted).create(**{"input": "Hi", **options}, stream=True)
    assert raised.value.param == field
