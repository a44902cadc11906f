"""Any conversation that an API allows, under every published template."""

import contextlib
import copy
import json
import os
import threading
from random import Random

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tests.api.conversations import TOOLS, random_chat
from tests.support.templates import real_template, real_template_names
from tgi_trtllm import _native

CHATS = int(os.environ.get("FUZZ_EXAMPLES", 20))
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# Any text is one token: only the text matters here.
TOKENIZER = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
LIMITS = {"max_input_tokens": 8, "max_total_tokens": 9, "max_batch_size": 1, "vocab_size": 1}


@contextlib.contextmanager
def renderer(name):
    """Gives a function from a chat request to its prompt. A server for each would take minutes."""
    templates = {"default": real_template(name).read_text(encoding="utf-8")}
    config = {"chat_templates": templates, "special_tokens": SPECIAL_TOKENS}
    router = _native.Router({"tokenizer_json": TOKENIZER.to_str(), **config})
    settings = {"limits": LIMITS, "step_seconds": 0}
    backend = threading.Thread(target=_native.run_synthetic, args=(router.port, settings))
    backend.start()
    routes, inbox = _native.Offline(router, 600), _native.Inbox()

    def render(body):
        routes.submit(inbox, [(0, ("/chat_tokenize", json.dumps(body), None, False))])
        [(_, response)] = inbox.take(1, 60)
        assert response["status"] == 200, (response["body"], body)
        return json.loads(response["body"])["templated_text"]

    try:
        yield render
    finally:
        routes.close()
        backend.join()


@pytest.fixture(scope="module")
def tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=TOKENIZER, **SPECIAL_TOKENS)


def as_transformers_takes(message, source):
    message = copy.deepcopy(message)
    if message["role"] == "developer" and not any(f"{q}developer{q}" in source for q in "'\""):
        message["role"] = "system"
    if "reasoning_content" in message:
        message["reasoning"] = message["thinking"] = message["reasoning_content"]
    for call in message.get("tool_calls", ()):
        with contextlib.suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def accepted_prompt(tokenizer, source, chat):
    """What transformers renders, unless it fails, loses something or prints a list of parts."""
    messages = [as_transformers_takes(message, source) for message in chat.messages]
    try:
        prompt = tokenizer.apply_chat_template(
            messages,
            chat_template=source,
            add_generation_prompt=True,
            tokenize=False,
            **chat.options,
        )
    except Exception:
        return None
    lists_tools = "tools" not in chat.options or "Where." in prompt
    dumps_parts = "'type': 'text'" in prompt or '"type": "text"' in prompt
    return prompt if chat.is_in(prompt) and lists_tools and not dumps_parts else None


@pytest.mark.parametrize("name", real_template_names())
def test_every_text_is_in_the_prompt_which_is_transformers_own_if_it_has_one(name, tokenizer):
    source = real_template(name).read_text(encoding="utf-8")
    random = Random(name)
    with renderer(name) as render:
        for _ in range(CHATS):
            chat = random_chat(random)
            prompt = render(chat.body)
            assert chat.is_in(prompt), (chat.messages, prompt)
            if expected := accepted_prompt(tokenizer, source, chat):
                assert prompt == expected, chat.messages


def say(role, text):
    return {"role": role, "content": text}


def loop(number, arguments='{"path": "a"}'):
    id = f"{number:09}"
    call = {"id": id, "type": "function", "function": {"name": "qread", "arguments": arguments}}
    calling = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}
    return [calling, say("tool", f"Result {number}") | {"tool_call_id": id}]


@pytest.mark.parametrize(
    "name", ["qwen3_6", "qwen3_8", "deepseekv3_v2", "mistral_medium_3_5", "gptoss"]
)
def test_reminders_in_a_tool_loop_leave_earlier_turns_as_they_were(name):
    messages = [say("system", "One"), say("system", "Two"), say("user", "Go"), say("system", "Now")]
    with renderer(name) as render:
        earlier = ""
        for number in range(3):
            prompt = render({"messages": messages, "tools": TOOLS})
            assert prompt.startswith(earlier)
            last = messages[-1]["content"]
            earlier = prompt[: prompt.rindex(last) + len(last)]
            messages += [*loop(number), say("system", f"Reminder {number}")]


@pytest.mark.parametrize(
    ("cut", "kept"),
    [
        ('{"path": "a\\u00', {"path": "a"}),
        ('{"path": "a", "edits": [{"old": "b', {"path": "a", "edits": [{"old": "b"}]}),
        ('{"path": "a", "cou', {"path": "a"}),
        ('{"path": ', {}),
        ("[1]", {"arguments": [1]}),
        ("path=a", {"arguments": "path=a"}),
    ],
)
def test_a_call_that_was_cut_short_keeps_what_it_had(cut, kept):
    with renderer("qwen3_6") as render:
        ours, whole = (
            render({"messages": [say("user", "Go"), *loop(1, arguments)], "tools": TOOLS})
            for arguments in (cut, json.dumps(kept))
        )
    assert ours == whole


@pytest.mark.parametrize(
    ("name", "asked", "nearest"),
    [
        ("qwen3_8", "high", "xhigh"),
        ("qwen3_8", "minimal", "low"),
        ("mistral_medium_3_5", "minimal", "high"),
        ("mistral_large_4", "max", "high"),
        ("muse_spark", "none", "low"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_knows(tokenizer, name, asked, nearest):
    messages, source = [say("user", "Hi")], real_template(name).read_text(encoding="utf-8")
    options = {"add_generation_prompt": True, "tokenize": False, "reasoning_effort": nearest}
    with renderer(name) as render:
        prompt = render({"messages": messages, "reasoning_effort": asked})
    assert prompt == tokenizer.apply_chat_template(messages, chat_template=source, **options)
