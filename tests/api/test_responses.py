"""/v1/responses, through OpenAI's client."""

import itertools
import json

import openai
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from openai.types.responses import Response, ResponseStreamEvent

from tests.api.chat_servers import FIND_BOOK, HISTORY, SCRIPT, SCRIPTED_ARGUMENTS

TOOLS = [{"type": "function", **FIND_BOOK}]
WEB_SEARCH = {"type": "web_search"}
PATCH = 'Say "鲸"\n\\ 🐳'
LARK = r"""
start: "Say " (QUOTED | WORD) (LF /.{1,4}/)?
QUOTED: "\"" /[^"]/ "\""
WORD: "yes" | "no"
%import common.LF
"""
AGENT_TOOLS = [
    {"type": "namespace", "name": "library", "description": "Of books.", "tools": TOOLS},
    {"type": "custom", "name": "patch", "description": "Edits."},
    {"type": "tool_search", "execution": "client", "description": None, "parameters": None},
    WEB_SEARCH,
]
AGENT_CALLS = {
    "library__find_book": {"title": "Emma"},
    "patch": {"input": PATCH},
    "tool_search": {"query": "maps"},
}


def calling(calls):
    texts = (json.dumps({"name": name, "arguments": value}) for name, value in calls.items())
    return "\n".join(f"<tool_call>\n{text}\n</tool_call>" for text in texts)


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


def whole_and_streamed(server, **options):
    *events, last = responses(server).create(**options, stream=True)
    for event in (*events, last):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    whole = Response.model_validate(responses(server).create(**options).to_dict())
    return whole, last.response, events


def prompt_of(server, **options):
    """The prompt, less its special tokens, as the synthetic backend repeats it."""
    size = responses(server).create(**options, max_output_tokens=1).usage.input_tokens
    more = {"max_output_tokens": size, "extra_body": {"ignore_eos": True}}
    return responses(server).create(**options, **more).output_text


def test_calls_come_back_in_the_shape_of_their_tools(scripted):
    *both, events = whole_and_streamed(scripted, input=calling(AGENT_CALLS), tools=AGENT_TOOLS)
    for response in both:
        book, patch, search = response.output
        assert (book.type, book.namespace, book.name) == ("function_call", "library", "find_book")
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", PATCH)
        assert (search.type, search.arguments) == ("tool_search_call", {"query": "maps"})
        assert [tool.type for tool in response.tools] == ["namespace", "custom", "tool_search"]
    *deltas, done = (event for event in events if "custom_tool_call_input" in event.type)
    assert len(deltas) > 1 and "".join(event.delta for event in deltas) == done.input == PATCH
    assert [event.item for event in events if event.type.endswith("item.done")] == both[1].output
    scripted.wait_for_log("`web_search` is left out")
    assert scripted.log.count("`web_search` is left out") == 1


def saying(definition=LARK, syntax="lark"):
    format = {"type": "grammar", "syntax": syntax, "definition": definition}
    return [{"type": "custom", "name": "say", "format": format}]


@pytest.mark.parametrize("tools", [saying(), saying("(?s)Say.*", "regex")])
def test_an_input_that_fits_its_grammar_is_the_models_own(scripted, tools):
    *both, events = whole_and_streamed(
        scripted, input=calling({"say": {"input": PATCH}}), tools=tools
    )
    assert [response.output[0].input for response in both] == [PATCH] * 2
    assert "".join(e.delta for e in events if e.type.endswith("input.delta")) == PATCH
    assert both[0].tools[0].format.to_dict() == tools[0]["format"]


@pytest.mark.parametrize("seed", range(2))
def test_a_forced_input_fits_the_grammar_as_llguidance_reads_it(server, seed):
    options = {"tool_choice": {"type": "custom", "name": "say"}, "extra_body": {"seed": seed}}
    (call,) = responses(server).create(input="Speak.", tools=saying(), **options).output
    letters = LLTokenizer("byte")
    matcher = LLMatcher(letters, LLMatcher.grammar_from_lark(LARK))
    assert matcher.consume_tokens(letters.tokenize_str(call.input)) and matcher.is_accepting()


def test_a_recursive_grammar_is_refused(scripted):
    with pytest.raises(openai.BadRequestError, match="`start` is recursive") as raised:
        responses(scripted).create(input="Hi", tools=saying('start: "(" start? ")"'))
    assert raised.value.param == "tools"


def test_another_agents_message_is_a_users_and_a_hosted_search_is_left_out(scripted):
    parts = [
        {"type": "input_text", "text": "Task: "},
        {"type": "encrypted_content", "encrypted_content": "count."},
    ]
    items = [
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts},
    ]
    assert prompt_of(scripted, input=items) == prompt_of(scripted, input="Task: count.")


def test_such_calls_can_be_sent_back(scripted):
    calls = responses(scripted).create(input=calling(AGENT_CALLS), tools=AGENT_TOOLS).output
    book, patch, search = (call.call_id for call in calls)
    found = {"type": "namespace", "name": "maps", "tools": [{"type": "function", "name": "draw"}]}
    items = [
        *(call.to_dict() for call in calls),
        {"type": "function_call_output", "call_id": book, "output": "Shelf 4"},
        {"type": "custom_tool_call_output", "call_id": patch, "output": "Patched"},
        {"type": "tool_search_output", "call_id": search, "tools": [found]},
    ]
    prompt = prompt_of(scripted, input=items, tools=AGENT_TOOLS, tool_choice="none")
    for call, (name, arguments) in zip(calls, AGENT_CALLS.items(), strict=True):
        written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        assert f"{call.call_id}={written}" in prompt
    assert f"[tool {patch}] () Patched" in prompt

    items.append({"role": "user", "content": calling({"maps__draw": {}})})
    (call,) = responses(scripted).create(input=items, tools=AGENT_TOOLS).output
    assert (call.namespace, call.name) == ("maps", "draw")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_conversation_is_the_one_that_a_client_would_send(scripted, stream):
    client, question = responses(scripted), {"role": "user", "content": SCRIPT}
    first = client.create(input=[question], tools=TOOLS, instructions="Once.", stream=stream)
    first = list(first)[-1].response if stream else first
    assert client.retrieve(first.id).to_dict() == first.to_dict()
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Shelf 4"}
        for call in first.output[2:]
    ]
    items = [item.to_dict() for item in first.output]
    references = [{"id": first.output[0].id}]
    references += [{"type": "item_reference", "id": item.id} for item in first.output[1:]]
    expected = prompt_of(scripted, input=[question, *items, *results])
    assert "(Two books.) Looking." in expected
    assert prompt_of(scripted, input=results, previous_response_id=first.id) == expected
    assert prompt_of(scripted, input=[question, *references, *results]) == expected

    second = client.create(input=results, previous_response_id=first.id)
    client.delete(first.id)
    thanks = HISTORY[-1]
    everything = [question, *items, *results, second.output[0].to_dict(), thanks]
    continued = prompt_of(scripted, input=[thanks], previous_response_id=second.id)
    assert continued == prompt_of(scripted, input=everything)


@pytest.mark.parametrize("store", [True, False])
def test_an_id_that_is_gone(scripted, store):
    client = responses(scripted)
    response = client.create(input="Hi", store=store)
    assert response.store == store
    if store:
        client.delete(response.id)
    for action in (client.retrieve, client.delete):
        words = f'Response with id "{response.id}" not found.*Send the whole conversation'
        with pytest.raises(openai.NotFoundError, match=words):
            action(response.id)
    with pytest.raises(openai.BadRequestError) as raised:
        client.create(input="Hi", previous_response_id=response.id)
    assert raised.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match="was not found"):
        client.create(input=[{"id": response.output[0].id}])


def test_a_bare_request_is_answered_with_what_open_responses_requires(scripted):
    expected = {
        "background": False,
        "frequency_penalty": 0,
        "max_tool_calls": None,
        "presence_penalty": 0,
        "previous_response_id": None,
        "prompt_cache_key": None,
        "reasoning": {"effort": None, "summary": None},
        "safety_identifier": None,
        "service_tier": "default",
        "store": True,
        "temperature": 1,
        "text": {"format": {"type": "text"}},
        "top_logprobs": 0,
        "top_p": 1,
        "truncation": "disabled",
    }
    response = scripted.http.post("/v1/responses", json={"input": "Hi", "reasoning": {}}).json()
    assert {name: response[name] for name in expected} == expected
    assert response["completed_at"] >= response["created_at"]


def test_what_is_not_there_is_refused_by_name(scripted):
    assert "Compaction" in scripted.http.post("/v1/responses/compact", json={}).text
    assert "`stream`" in scripted.http.get("/v1/responses/resp_1?stream=true").text
    handshake = {"upgrade": "websocket", "sec-websocket-key": "a"}
    assert "WebSocket" in scripted.http.get("/v1/responses", headers=handshake).text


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


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "find_book"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "namespace", "name": "library"}, WEB_SEARCH],
        },
    ],
)
def test_a_forced_call_in_a_namespace(server, choice):
    response = responses(server).create(
        input="Hi", tools=AGENT_TOOLS, tool_choice=choice, parallel_tool_calls=False, temperature=0
    )
    (call,) = response.output
    assert (call.namespace, call.name) == ("library", "find_book")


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
        ({"tools": [{"type": "local_shell"}]}, "tools"),
        ({"tools": [{"type": "namespace", "name": "a" * 300, "tools": TOOLS}]}, "tools"),
        ({"tools": [WEB_SEARCH], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEB_SEARCH, *TOOLS], "tool_choice": WEB_SEARCH}, "tool_choice"),
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0]"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id"),
        ({"text": {"format": {"type": "grammar"}}}, "text.format"),
    ],
)
def test_refusals_name_their_field(scripted, options, field):
    with pytest.raises(openai.BadRequestError) as raised:
        responses(scripted).create(**{"input": "Hi", **options}, stream=True)
    assert raised.value.param == field
