"""Sends seeded mutations of rich requests. Each must get an answer or a 4xx, in valid JSON."""

import asyncio
import copy
import json
import os
import random
from collections import Counter

from benchmarks.http_client import Connection, post
from tests.operations.clients import ask, wait_until_idle
from tests.operations.routes import CHAT, GENERATE, ROUTES

SEED = os.environ.get("FUZZ_SEED", "0")
# A mutation may lift the token limit. Its client then leaves, which is a test too.
PATIENCE_SECONDS = 1
SCHEMA = {"type": "object", "properties": {"title": {"type": "string", "pattern": "a+"}}}
TOOL = {"name": "find", "description": "Finds.", "parameters": SCHEMA}
CALL = '<think>Hm</think><tool_call>{"name": "find", "arguments": {"title": "鲸"}}</tool_call>'
PIECES = [
    *CALL.partition("</think>"),
    *'{}[]":,\\\n\r\0 \U0001d538\u2028',
    "<|im_end|>",
    "{{ 7*7 }}",
]
VALUES = [
    *(None, True, False, "", [], {}, [[]], [None], {"": {}}, {"$ref": "#"}, "(a{99}){99}", "(?<"),
    *(0, 1, 2, -1, 0.5, -0.0, 1e-45, 3e38, 1e308, 49151, 49152, 2**31, 2**32, 2**64, -(2**63)),
    *("\ud800", "required", "system", "tool", [0], [49152], [[1, 2], []], {"49152": 100}),
]
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "seed": 1, "repetition_penalty": 1.1}
USE = {"type": "tool_use", "id": "c", "name": "find", "input": {"title": "a"}}
FUNCTION = {"name": "find", "arguments": '{"title": "a"}'}
OPTIONS = {
    "tgi": [
        {"truncate": 3, "top_n_tokens": 2, "stop": ["at"], "return_full_text": True},
        {"grammar": {"type": "json", "value": SCHEMA}, "ignore_eos": False},
        {"grammar": {"type": "regex", "value": "[a-c]+"}, "ignore_eos": False},
        {"best_of": 2, "decoder_input_details": True, "typical_p": 0.5, **SAMPLING},
    ],
    "completions": [
        {"prompt": [[1, 2], [3]], "echo": True, "logprobs": 2, "logit_bias": {"5": 1}},
        {"n": 2, "stop": ["at", "\U0001d538"], "min_tokens": 2, "stop_token_ids": [5], **SAMPLING},
    ],
    "chat": [
        {"logprobs": True, "top_logprobs": 2, "frequency_penalty": 1, "min_p": 0.1, **SAMPLING},
        {
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
            "chat_template_kwargs": {"enable_thinking": True},
            "ignore_eos": False,
        },
        {
            "messages": [
                {"role": "assistant", "tool_calls": [{"id": "c", "function": FUNCTION}]},
                {"role": "tool", "tool_call_id": "c", "content": "Shelf 4"},
                {"role": "user", "content": [{"type": "text", "text": CALL}]},
            ],
            "tools": [{"type": "function", "function": TOOL}],
            "tool_choice": "auto",
        },
    ],
    "anthropic": [
        {
            "system": [{"type": "text", "text": "Be brief."}],
            "messages": [
                {"role": "assistant", "content": [USE]},
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c"}]},
                {"role": "user", "content": CALL},
            ],
            "tools": [{"name": "find", "input_schema": SCHEMA}],
            "tool_choice": {"type": "auto"},
            "stop_sequences": ["never"],
        }
    ],
    "responses": [
        {
            "input": [
                {"type": "function_call", "call_id": "c", **FUNCTION},
                {"type": "function_call_output", "call_id": "c", "output": "Shelf 4"},
                {"role": "user", "content": [{"type": "input_text", "text": CALL}]},
            ],
            "tools": [{"type": "function", **TOOL}],
        }
    ],
    "triton": [{"parameters": {"stop_words": ["at"], "end_id": 2, **SAMPLING}}],
}
TARGETS = [
    *ROUTES,
    *(GENERATE._replace(path=path) for path in ("/", "/tokenize", "/invocations")),
    *(CHAT._replace(path=path) for path in ("/chat_tokenize", "/invocations")),
]


def places(value):
    """Every container in `value`, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutate(body, chance):
    everywhere = list(places(body))
    container, key = chance.choice(everywhere)
    old = container[key]
    match chance.randrange(6):
        case 0:
            del container[key]
        case 1:
            other, other_key = chance.choice(everywhere)
            container[key] = copy.deepcopy(other[other_key])
        case 2 | 3 if isinstance(old, str):
            start, end = sorted(chance.choices(range(len(old) + 1), k=2))
            container[key] = old[:start] + "".join(chance.choices(PIECES, k=2)) + old[end:]
        case _:
            container[key] = copy.deepcopy(chance.choice(VALUES))


def case(chance, tokens):
    route = chance.choice(TARGETS)
    body = copy.deepcopy(route.body(tokens, **chance.choice(OPTIONS[route.api])))
    for _ in range(chance.randint(1, 2)):
        mutate(body, chance)
    raw = bytearray(json.dumps(body).encode())
    if chance.random() < 0.1:
        raw[chance.randrange(len(raw))] = chance.randrange(256)
    return route.path, bytes(raw)


def check(status, text):
    assert status in (200, 400, 404, 422, 429)
    if status != 200 or not text.startswith(("data:", "event:")):
        json.loads(text)
        return
    # The strictest of the clients split lines as Python does.
    for line in filter(None, text.splitlines()):
        field, _, value = line.partition(":")
        assert field in ("data", "event", "")
        if field == "data" and value != " [DONE]":
            assert not json.loads(value).get("error")


def fuzz(server, cases, tokens):
    """Returns how often each status came."""
    statuses, numbers = Counter(), iter(range(int(os.environ.get("FUZZ_CASES", cases))))

    async def client():
        for number in numbers:
            path, body = case(random.Random(f"{SEED}/{number}"), tokens)
            connection = await Connection.open(server.port)
            try:
                response = connection.send(post(path, body))
                if (await asyncio.wait([response], timeout=PATIENCE_SECONDS))[0]:
                    status, text = response.result()
                    statuses[status] += 1
                    check(status, text.decode())
                else:
                    statuses["left"] += 1
            except Exception as error:
                raise AssertionError(f"case {number}: {path} {body!r}: {response}") from error
            finally:
                connection.close()

    async def clients():
        await asyncio.gather(*(client() for _ in range(4)))

    asyncio.run(clients())
    wait_until_idle(server)
    assert ask(server) == 2
    assert "panicked" not in server.log
    return statuses
