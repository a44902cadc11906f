"""/v1/messages, through Anthropic's client."""

import anthropic
import pydantic
import pytest

from tests.api.chat_servers import BOOK, HISTORY, SCRIPT, SCRIPTED_ARGUMENTS

TOOLS = [{"name": "find_book", "description": "Finds a book.", "input_schema": BOOK}]
GREEDY = {"extra_body": {"temperature": 0}}


def messages(server):
    return anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0).messages


def request(text, **options):
    chat = [{"role": "user", "content": text}]
    return {"model": "any", "max_tokens": 200, "messages": chat, **options}


def both_ways(server, options):
    with messages(server).stream(**options) as stream:
        streamed = stream.get_final_message()
    return messages(server).create(**options), streamed


def test_the_answer_and_its_counts_are_those_of_transformers(server, reference):
    options = request("Name a river.", system=[{"type": "text", "text": "Be brief."}], max_tokens=4)
    chat = [HISTORY[0], *options["messages"]]
    ids = reference.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    text = reference.greedy(ids, 4).text
    for message in both_ways(server, options | GREEDY):
        assert [block.text for block in message.content] == [text]
        usage = message.usage
        assert usage.input_tokens + usage.cache_read_input_tokens == len(ids)
        assert usage.output_tokens == 4
        assert (message.role, message.stop_reason) == ("assistant", "max_tokens")
    del options["max_tokens"]
    assert messages(server).count_tokens(**options).input_tokens == len(ids)


@pytest.mark.parametrize(
    ("stops", "text", "reason", "sequence"),
    [
        ([], "The harbour", "end_turn", None),
        (["harb"], "The ", "stop_sequence", "harb"),
        (["The"], "", "stop_sequence", "The"),
    ],
)
def test_stop_reasons(scripted, stops, text, reason, sequence):
    for message in both_ways(scripted, request("The harbour", stop_sequences=stops)):
        assert message.content[0].text == text
        assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_thinking_text_and_calls_are_blocks(scripted):
    for message in both_ways(scripted, request(SCRIPT, tools=TOOLS)):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text) == ("Two books.", "Looking.")
        assert [call.input for call in calls] == SCRIPTED_ARGUMENTS
        assert {call.name for call in calls} == {"find_book"}
        assert message.stop_reason == "tool_use"


def test_thinking_ends_at_its_budget(scripted):
    budget = len(scripted.tokenizer.encode("<think>One two"))
    thinking = {"type": "enabled", "budget_tokens": budget}
    for message in both_ways(scripted, request("<think>One two three", thinking=thinking)):
        # The backend starts its script again, now as the answer.
        thought, answer = message.content
        assert (thought.thinking, answer.text) == ("One two", "<think>One two three")


def test_events_come_in_order(scripted):
    events = messages(scripted).create(**request("<think>a</think>b"), stream=True)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    order = ["message_start", *block, *block, "message_delta", "message_stop"]
    assert [event.type for event in events] == order


def test_a_tool_loop_reaches_the_template(scripted):
    length, echo = scripted.echo_of(HISTORY)
    call = [
        {"type": "thinking", "thinking": "A book.", "signature": ""},
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "c1", "name": "find_book", "input": {"title": "Emma"}},
    ]
    result = [
        {
            "type": "tool_result",
            "tool_use_id": "c1",
            "content": [{"type": "text", "text": "Shelf 4"}],
        },
        {"type": "text", "text": "Thanks.", "cache_control": {"type": "ephemeral"}},
    ]
    chat = [HISTORY[1], {"role": "assistant", "content": call}, {"role": "user", "content": result}]
    options = request("", messages=chat, system="Be brief.", max_tokens=length)
    message = messages(scripted).create(**options, extra_body={"ignore_eos": True})
    assert (message.usage.input_tokens, message.content[0].text) == (length, echo)


def test_a_billing_header_does_not_defeat_the_cache(server):
    def ask(nonce):
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"
        system = [{"type": "text", "text": text} for text in (header, "Be brief. " * 20)]
        return request("Hi", system=system, max_tokens=1)

    plain = request("Hi", system="Be brief. " * 20)
    del plain["max_tokens"]
    length = messages(server).count_tokens(**plain).input_tokens
    messages(server).create(**ask("a1"))
    for message in both_ways(server, ask("b2")):
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == length
        assert message.usage.input_tokens <= 16
    start, *_, delta, _ = messages(server).create(**ask("c3"), stream=True)
    assert start.message.usage.cache_read_input_tokens == delta.usage.cache_read_input_tokens > 0


NOTE = {"type": "text", "text": "Shelf 4"}


@pytest.mark.parametrize(
    ("block", "text"),
    [
        (
            {"type": "document", "source": {"type": "text", "data": "Shelf 4"}, "title": "Notes"},
            "Notes\nShelf 4",
        ),
        ({"type": "document", "source": {"type": "content", "content": [NOTE]}}, "Shelf 4"),
        (
            {"type": "search_result", "source": "index", "title": "Notes", "content": [NOTE]},
            "Notes\nindex\nShelf 4",
        ),
        ({"type": "tool_reference", "tool_name": "find_book"}, "The tool find_book is available."),
    ],
)
def test_blocks_that_hold_text_are_text(scripted, block, text):
    def echo(content):
        return messages(scripted).create(**request(content)).content[0].text

    assert echo([block, {"type": "text", "text": "Where?"}]) == f"{text}\n\nWhere?"
    assert echo([{"type": "tool_result", "tool_use_id": "c1", "content": [block]}]) == text


def test_a_deferred_tool_is_defined_once_where_it_is_loaded(scripted):
    tools = [{"name": "search", "input_schema": {}}, TOOLS[0] | {"defer_loading": True}]
    reference = {"type": "tool_reference", "tool_name": "find_book"}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [reference] * 2}

    def size(tools):
        chat = [{"role": "user", "content": "Hi"}]
        return messages(scripted).count_tokens(model="any", messages=chat, tools=tools).input_tokens

    hosted_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert size(tools[:1]) == size(tools) < size([*tools, hosted_search])
    echo = messages(scripted).create(**request([result], tools=tools)).content[0].text
    assert echo.count("Finds a book.") == 1


SEARCH = {"type": "web_search_20250305", "name": "web_search"}


def test_server_tools_are_left_out_and_their_history_is_kept(scripted):
    def count(tools):
        return messages(scripted).count_tokens(model="any", messages=HISTORY[1:2], tools=tools)

    assert count([SEARCH, *TOOLS]) == count(TOOLS) != count([SEARCH]) == count([])
    scripted.wait_for_log("`web_search` is left out")
    assert scripted.log.count("`web_search` is left out") == 1
    found = {"type": "web_search_result", "title": "Emma", "encrypted_content": "AAAA"}
    searched = [
        {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "Emma"}},
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [found]},
    ]
    chat = [HISTORY[1], {"role": "assistant", "content": searched}]
    answer = messages(scripted).create(**request("", messages=chat))
    assert answer.content[0].text == '[{"type":"web_search_result","title":"Emma"}]'


def test_thinking_is_asked_of_the_template(scripted):
    chat = HISTORY[1:2]
    count = messages(scripted).count_tokens(
        model="any", messages=chat, thinking={"type": "adaptive"}
    )
    assert count.input_tokens == scripted.echo_of(chat, enable_thinking=True)[0]
    assert count.input_tokens > scripted.echo_of(chat)[0]


@pytest.mark.parametrize(
    "choice",
    [{"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "find_book"}],
)
def test_a_forced_call(server, choice):
    message = messages(server).create(**request("Hi", tools=TOOLS, tool_choice=choice), **GREEDY)
    (call,) = message.content
    assert (message.stop_reason, call.name) == ("tool_use", "find_book")
    assert call.input["title"] in BOOK["properties"]["title"]["enum"]


def test_structured_output(server):
    class Fruit(pydantic.BaseModel):
        ripe: bool

    message = messages(server).parse(**request("Is it ripe?"), output_format=Fruit, **GREEDY)
    assert isinstance(message.parsed_output, Fruit)


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (request([IMAGE]), "`messages` has an image (`image_url`, `input_image` or `image`)"),
        (request("Hi", messages=[]), "`messages`"),
        (request("Hi", max_tokens=0), "`max_tokens`"),
        (request([IMAGE | {"type": "document"}]), "`document` that is not text"),
        (request("Hi", tools=[SEARCH], tool_choice={"type": "any"}), "`web_search`"),
        (request("Hi", tools=[{"type": "bash_20250124", "name": "bash"}]), "bash_20250124"),
        (request("Hi", tools=TOOLS, tool_choice={"type": "tool"}), "`tool_choice.name`"),
        (request("a " * 9000), "prompt is too long"),
    ],
)
def test_refusals_have_anthropics_shape(scripted, options, reason, stream):
    with pytest.raises(anthropic.BadRequestError) as raised:
        messages(scripted).create(**options, stream=stream)
    body = raised.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert reason in body["error"]["message"]


def test_a_stream_starts_with_no_output_and_template_variables_apply(scripted):
    def start(**more):
        first, *_ = messages(scripted).create(**request("Hi"), **more, stream=True)
        return first.message.usage

    thinking = start(thinking={"type": "adaptive"})
    assert start(extra_body={"chat_template_kwargs": {"enable_thinking": True}}) == thinking
    assert thinking.input_tokens > start().input_tokens
    assert thinking.output_tokens == 0
