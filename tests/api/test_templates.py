"""Prompts are the bytes and tokens that transformers gives."""

import copy
import json

import pytest

from tests.api.chat_servers import FIND_BOOK, HISTORY, TemplateServer

CHAT = [
    {"role": "system", "content": " Be <brief> & kind. "},
    {"role": "user", "content": "鲸?"},
    {"role": "assistant", "content": "A whale. "},
    {"role": "user", "content": "Thanks."},
]
DATA = {
    "text": "<é> & 'a' \"b\" 🐳\n\x7f",
    "none": None,
    "flags": [True, False],
    "true": True,
    "whole": 3,
    "floats": [1.0, 1e-7, 1e22, 0.0001],
    "small": 2.5e-9,
    "empty": [{}, []],
    "map": {"z": "it's", "a": 1},
}
TOOLS = [{"function": {"strict": True, **FIND_BOOK}, "type": "function"}]


@pytest.fixture(scope="module")
def templated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templated")
    with TemplateServer(folder, default="constructs.jinja", tool_use="scripted.jinja") as server:
        yield server


def render(server, messages, **fields):
    response = server.http.post("/chat_tokenize", json={"messages": messages, **fields})
    assert response.status_code == 200, response.text
    answer = response.json()
    return answer["templated_text"], [token["id"] for token in answer["tokenize_response"]]


def expected(tokenizer, messages, **options):
    options = {"add_generation_prompt": True, "return_dict": False, **options}
    return tuple(
        tokenizer.apply_chat_template(messages, tokenize=tokenize, **options)
        for tokenize in (False, True)
    )


@pytest.mark.parametrize(
    "case",
    [
        "whitespace",
        "tojson",
        "printing",
        "tests",
        "methods",
        "filters",
        "control",
        "generation",
        "globals",
    ],
)
def test_constructs(templated, case):
    variables = {"case": case, "data": DATA}
    ours = render(templated, CHAT, chat_template_kwargs=variables)
    assert ours == expected(templated.tokenizer, CHAT, **variables)


def test_a_template_that_knows_parts_and_developers_gets_them(templated):
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    assert render(templated, messages) == expected(templated.tokenizer, messages)


def test_another_template_gets_strings_and_a_system_role(synthetic_server, reference):
    parts = [{"type": "text", "text": "Name "}, {"type": "text", "text": "a river."}]
    sent = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    meant = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a river."},
    ]
    assert render(synthetic_server, sent) == expected(reference.tokenizer, meant)


def test_a_final_assistant_message_is_continued(templated, synthetic_server, reference):
    """One template trims the message and the other does not."""
    pairs = [(templated, templated.tokenizer), (synthetic_server, reference.tokenizer)]
    for server, tokenizer in pairs:
        continued = {"continue_final_message": True, "add_generation_prompt": False}
        assert render(server, CHAT[:3]) == expected(tokenizer, CHAT[:3], **continued)
        assert render(server, CHAT[:3], continue_final_message=False) == expected(
            tokenizer, CHAT[:3]
        )
        closed = {"add_generation_prompt": False}
        assert render(server, CHAT[:3], **closed) == expected(tokenizer, CHAT[:3], **closed)


@pytest.mark.parametrize("content", ["Looking.", None])
def test_tools_pick_their_template_and_history_reaches_it(templated, content):
    meant = copy.deepcopy(HISTORY)
    meant[2]["content"] = content
    sent = copy.deepcopy(meant)
    function = sent[2]["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    if content is None:
        del meant[2]["content"]
    assert render(templated, sent, tools=TOOLS) == expected(templated.tokenizer, meant, tools=TOOLS)


@pytest.mark.parametrize("thinking", ["A book.", [{"type": "text", "text": "A book."}]])
def test_a_thinking_part_is_reasoning(scripted, thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "Looking."}]
    sent = [HISTORY[1], {"role": "assistant", "content": parts}, HISTORY[4]]
    meant = [
        HISTORY[1],
        sent[1] | {"content": "Looking.", "reasoning_content": "A book."},
        HISTORY[4],
    ]
    assert render(scripted, sent) == expected(scripted.tokenizer, meant)


def test_a_template_with_no_tools_is_told_of_them(synthetic_server):
    text, _ = render(synthetic_server, HISTORY, tools=TOOLS)
    assert json.dumps(FIND_BOOK) in text.split("<|im_end|>")[0]
    assert '{"name": "find_book", "arguments": {"title": "Emma"}}' in text
    assert "<|im_start|>user\nResult of find_book: Shelf 4\n\nThanks.<|im_end|>" in text


@pytest.mark.parametrize(
    ("case", "reason"), [("refusal", "Roles must alternate"), ("endless", "work limit")]
)
def test_a_template_that_gives_no_prompt_is_the_clients_error(templated, case, reason):
    body = {"messages": CHAT, "chat_template_kwargs": {"case": case}}
    response = templated.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert reason in response.json()["error"]["message"]


def test_a_thousand_turns_and_a_hundred_tools(templated):
    messages = HISTORY[1:] * 250
    tools = [{"type": "function", "function": FIND_BOOK | {"name": f"f{n}"}} for n in range(100)]
    ours = render(templated, messages, tools=tools)
    assert ours == expected(templated.tokenizer, messages, tools=tools)
