import json
from itertools import groupby

import pytest

from tests.capture.target import TEMPLATE
from tests.support.models import DEFAULT_MODEL
from tgi_trtllm._capture.rows import READ_OPTIONS, RowTokenizer
from tgi_trtllm._jobs.files import jsonl
from tgi_trtllm._model.description import describe
from tgi_trtllm._model.resolve import resolve_checkpoint
from tgi_trtllm._options import ModelOptions

# The user says the assistant's words first, and both recur in the markup.
CHAT = [
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": [{"type": "text", "text": "Again"}]},
    {"role": "assistant", "content": "user"},
]
THINKS_LAST = (
    "{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% if loop.last and m.role == 'assistant' %}[think]{% endif %}{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:[think]{% endif %}"
)
MARKED = (
    "{% for m in messages %}{% if m.role == 'assistant' %}>{% generation %}{{ m.content }}."
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
NO_END = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
ENDS_LAST = TEMPLATE.replace(
    "<|end|>", "{{ '<|end|>' if loop.last and m.role != 'user' else ';' }}"
)
IN_PARTS = TEMPLATE.replace("m.content", "m.content[0].text")
CALL = {"type": "function", "function": {"name": "add", "arguments": "{}"}}
TOOL = {"type": "function", "function": {"name": "add"}}
CALLING = [CHAT[0], {"role": "assistant", "content": None, "tool_calls": [CALL]}]
CALLS = (
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments or '' }}"
    "{% endfor %}"
)


def encode(model_id, row, template=None):
    options = ModelOptions(str(model_id), chat_template=template)
    model = resolve_checkpoint(options, weights=False, trust_remote_code=False)
    encoder = RowTokenizer(describe(model, options, trust_remote_code=False))
    return encoder.encode(0, jsonl.parse(json.dumps(row), "row 0", READ_OPTIONS))


def trained_texts(tokenizer, row):
    runs = groupby(zip(row.ids.tolist(), row.loss_mask, strict=True), key=lambda pair: pair[1])
    return [
        tokenizer.decode([id for id, _ in run], skip_special_tokens=False)
        for trained, run in runs
        if trained
    ]


def test_a_real_template_gives_transformers_ids_and_the_assistants_turns(default_model):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(default_model)
    chat = [*CHAT[:2], {"role": "user", "content": "¿Qué?"}, {"role": "assistant", "content": "🙂"}]
    row = encode(DEFAULT_MODEL, {"messages": chat})
    assert row.ids.tolist() == tokenizer.apply_chat_template(chat, return_dict=True)["input_ids"]
    assert trained_texts(tokenizer, row) == ["assistant<|im_end|>", "🙂<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "texts"),
    [
        (TEMPLATE, ["assistant<|end|>", "user<|end|>"]),
        (THINKS_LAST, ["assistant<|end|>", "user<|end|>"]),
        (ENDS_LAST, ["assistant;", "user<|end|>"]),
        (IN_PARTS, ["assistant<|end|>", "user<|end|>"]),
        (MARKED, ["assistant.", "user."]),
        (NO_END, ["assistant", "user"]),
    ],
)
def test_the_mask_covers_the_assistants_turns(target, template, texts):
    row = encode(target.folder, {"messages": CHAT}, template)
    assert trained_texts(target.tokenizer, row) == texts


@pytest.mark.parametrize(
    "content",
    [
        "{{ m.content }}" + CALLS,
        "{{ m.content + '' }}" + CALLS,
        "{% if m.content is none %}" + CALLS + "{% endif %}",
    ],
)
def test_a_call_without_content_is_only_the_call(target, content):
    template = "{{ tools }}" + TEMPLATE.replace("{{ m.content }}", content)
    row = encode(target.folder, {"messages": CALLING, "tools": [TOOL]}, template)
    assert trained_texts(target.tokenizer, row) == ["add<|end|>"]


ADD = {"name": "add", "parameters": {"type": "object", "properties": {"a": {"default": None}}}}
TWO_CALLS = [
    {"role": "user", "content": "Add twice"},
    {"role": "assistant", "tool_calls": [CALL | {"id": "first"}, CALL | {"id": "second"}]},
    {"role": "tool", "tool_call_id": "first", "content": "1"},
    {"role": "tool", "tool_call_id": "second", "content": "2"},
    {"role": "assistant", "content": "Done"},
]


def test_tools_that_the_template_does_not_print_are_worded_as_by_the_server(
    default_model, synthetic_server
):
    from transformers import AutoTokenizer

    chat = {"messages": TWO_CALLS, "tools": [{"type": "function", "function": ADD}]}
    served = synthetic_server.http.post(
        "/chat_tokenize", json=chat | {"add_generation_prompt": False}
    ).json()
    assert '"default": null' in served["templated_text"]
    row = encode(DEFAULT_MODEL, chat)
    assert row.ids.tolist() == [token["id"] for token in served["tokenize_response"]]
    call = '<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    trained = trained_texts(AutoTokenizer.from_pretrained(default_model), row)
    assert trained == [f"{call}\n\n{call}<|im_end|>", "Done<|im_end|>"]


def test_calls_that_a_template_takes_one_at_a_time_are_a_turn_each(target):
    one = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
    template = TEMPLATE.replace("{{ m.content }}", one + "{{ m.content }}" + CALLS)
    row = encode(target.folder, {"messages": TWO_CALLS}, template)
    assert trained_texts(target.tokenizer, row) == ["add<|end|>", "add<|end|>", "Done<|end|>"]


def test_bare_functions_and_thinking_as_in_transformers_data_sets(target):
    printed = "{{ m.thinking }}" + CALLS
    template = "{{ tools[0].function.name if tools }}" + TEMPLATE.replace(
        "{{ m.content }}", "{{ m.content }}" + printed
    )
    answer = {"role": "assistant", "thinking": "hm ", "tool_calls": [CALL["function"]]}
    row = encode(target.folder, {"messages": [CHAT[0], answer], "tools": [ADD]}, template)
    assert trained_texts(target.tokenizer, row) == ["hm add<|end|>"]


def test_generation_blocks_give_transformers_mask(default_model):
    from transformers import AutoTokenizer

    template = (
        "{% for m in messages %}\n<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}\n"
        "  {% generation %}\n{{ m.content }}<|im_end|>\n  {%- endgeneration %}\n\n"
        "{% else %}\n{{ m.content }}<|im_end|>\n{% endif %}\n{% endfor %}"
    )
    chat = [*CHAT[:2], {"role": "user", "content": "¿Qué?"}, {"role": "assistant", "content": "Sí"}]
    expected = AutoTokenizer.from_pretrained(default_model).apply_chat_template(
        chat, chat_template=template, return_dict=True, return_assistant_tokens_mask=True
    )
    row = encode(DEFAULT_MODEL, {"messages": chat}, template)
    assert row.ids.tolist() == expected["input_ids"]
    assert row.loss_mask.tolist() == expected["assistant_masks"]


def test_a_developer_is_the_system_unless_the_template_knows_it(target):
    chat = {"messages": [{"role": "developer", "content": ""}]}
    for template, role in {TEMPLATE: "system", "{# 'developer' #}" + TEMPLATE: "developer"}.items():
        assert target.tokenizer.decode(encode(target.folder, chat, template).ids) == f"{role}:\n"


@pytest.mark.parametrize(
    ("row", "template", "reason"),
    [
        ([1], None, "not a JSON object"),
        ({"text": "a"}, None, "exactly one of"),
        ({"prompt": "a", "input_ids": [1]}, None, "exactly one of"),
        ({"prompt": ""}, None, "no tokens"),
        ({"prompt": "\ud800"}, None, "surrogate"),
        ({"input_ids": [1, -2]}, None, "token ids"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, None, "each of its 2 tokens"),
        ({"messages": [{"content": "a"}]}, None, "needs a role"),
        ({"messages": [{"role": "user", "content": None}]}, None, "and text"),
        ({"messages": [{"role": "user", "content": {"text": "a"}}]}, None, "and text"),
        ({"messages": CHAT, "chat_template_kwargs": {"continue_final_message": 1}}, None, "kwargs"),
        ({"messages": CHAT}, "{{ raise_exception('no chats') }}", "no chats"),
        ({"messages": CHAT}, "{{ messages | length > 2 }}" + TEMPLATE, "rewrites earlier turns"),
    ],
)
def test_a_bad_row_says_why(target, row, template, reason):
    assert reason in encode(target.folder, row, template).reason
