"""What users really send fits; past a limit, the refusal names it."""

import json
import sys
from pathlib import Path

import pytest

from tests.operations import large_requests
from tests.operations.clients import ask
from tests.operations.large_requests import chained_schema, with_schema
from tests.operations.routes import CHAT, COMPLETIONS, GENERATE, ROUTES
from tests.support.server import Server

PAYLOAD_LIMIT = 16 << 20
VALUE_LIMIT = 1 << 18


@pytest.fixture(scope="module")
def roomy():
    with Server("--backend", "synthetic", "--max-total-tokens", 131_072) as server:
        yield server


@pytest.mark.parametrize(
    ("build", "size", "least_tokens"),
    [
        (large_requests.long_prompt, 128_000, 128_000),
        (large_requests.many_turns, 1000, 20_000),
        (large_requests.many_tools, 100, 10_000),
        (large_requests.many_stop_strings, 256, 1),
        (large_requests.large_schema, 1000, 1),
    ],
)
def test_large_requests_work(roomy, build, size, least_tokens):
    response = roomy.http.post(CHAT.path, json=build(size))
    assert response.status_code == 200, response.text
    assert response.json()["usage"]["prompt_tokens"] >= least_tokens


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    ("route", "body", "limit"),
    [
        (CHAT, lambda: large_requests.long_prompt(132_000), "131072"),
        (CHAT, lambda: large_requests.long_prompt(2_000_000), "131072"),
        (CHAT, lambda: large_requests.many_stop_strings(257), "256"),
        (CHAT, lambda: CHAT.body(1, stop="a" * 4097), "4096"),
        (CHAT, lambda: CHAT.body(1, stop_token_ids=list(range(1025))), "1024"),
        (CHAT, lambda: CHAT.body(1, n=129), "128"),
        (CHAT, lambda: large_requests.large_schema(20_000), "1048576"),
        (CHAT, lambda: large_requests.large_schema(10_001), "limit is 10000"),
        (CHAT, lambda: with_schema({"required": list(map(str, range(10_001)))}), "limit is 10000"),
        (CHAT, lambda: with_schema(chained_schema(520)), "1024 levels"),
        (CHAT, lambda: with_schema(chained_schema(520, by_anchor=True)), "1024 levels"),
        (CHAT, lambda: with_schema({"items": chained_schema(520) | {"$id": "a"}}), "1024 levels"),
        (
            GENERATE,
            lambda: GENERATE.body(
                1, "a " * 300_000, truncate=5, best_of=128, do_sample=True, return_full_text=True
            ),
            "67108864",
        ),
        (CHAT, lambda: CHAT.body(1, chat_template_kwargs=nested(128)), "127"),
        (CHAT, lambda: CHAT.body(1, guided_json=json.dumps([[]] * VALUE_LIMIT)), "262144"),
        (CHAT, lambda: large_requests.many_arguments(VALUE_LIMIT + 2), "262144"),
        (CHAT, lambda: large_requests.many_arguments(70_000), "limit is 65536"),
        (CHAT, lambda: CHAT.body(1, guided_json=json.dumps([[]] * 32_768)), "limit is 32768"),
        (GENERATE, lambda: GENERATE.body(1, "a" * 300_000), "limit is 262144"),
        (
            GENERATE,
            lambda: GENERATE.body(1, grammar={"type": "regex", "value": "a" * 65_537}),
            "65536",
        ),
    ],
)
def test_a_refusal_names_the_limit(roomy, route, body, limit):
    response = roomy.http.post(route.path, json=body())
    assert response.status_code in (400, 422)
    assert limit in route.ending(response.status_code, response.text)
    assert ask(roomy) == 2


@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_a_body_of_too_many_values_is_refused_in_the_apis_format(roomy, route):
    response = roomy.http.post(route.path, json=route.body(1, user=[0] * VALUE_LIMIT))
    assert response.status_code == 413
    assert f"limit is {VALUE_LIMIT}" in route.ending(413, response.text)


@pytest.mark.parametrize(
    ("item", "count", "bytes_each", "limit"),
    [(0, 70_000, 16, 65_536), ([[[[]]]], 8_200, 4 * 48, 32_768)],
)
def test_many_values_need_a_body_in_proportion(roomy, item, count, bytes_each, limit):
    body = json.dumps(CHAT.body(1, unread=[item] * count), separators=(",", ":"))
    response = roomy.http.post(CHAT.path, content=body)
    assert response.status_code == 413
    assert f"limit is {limit}" in CHAT.ending(413, response.text)
    spacious = body.ljust((count + 20) * bytes_each)
    assert roomy.http.post(CHAT.path, content=spacious).status_code == 200


@pytest.mark.parametrize("words", [0, 511, 512, 513, 2000])
def test_a_long_reply_of_tokens_is_whole(roomy, words):
    tokens = roomy.http.post("/tokenize", json={"inputs": " the" * words}).json()
    assert [(token["text"], token["start"]) for token in tokens] == [
        (" the", 4 * index) for index in range(words)
    ]


def test_token_ids_do_not_count_as_values(roomy):
    body = COMPLETIONS.body(1, [[5] * 100_000] * 3)
    assert roomy.http.post(COMPLETIONS.path, json=body).json()["usage"]["prompt_tokens"] == 300_000


def test_a_schema_may_refer_to_itself(roomy):
    children = {"type": "array", "items": {"$ref": "#"}}
    tree = with_schema({"properties": {"left": children, "right": children}})
    assert roomy.http.post(CHAT.path, json=tree).status_code == 200


def test_a_schema_may_have_anchors(roomy):
    body = with_schema(chained_schema(100, by_anchor=True))
    assert roomy.http.post(CHAT.path, json=body).status_code == 200


def test_the_results_of_a_tool_do_not_each_repeat_an_endless_name(roomy):
    call = {"id": "1", "function": {"name": "ferry " * 2000}}
    results = [{"role": "tool", "tool_call_id": "1", "content": "Late."}] * 100
    body = CHAT.body(1, messages=[{"role": "assistant", "tool_calls": [call]}, *results])
    assert roomy.http.post(CHAT.path, json=body).json()["usage"]["prompt_tokens"] < 10_000


def cpu_ticks(task):
    fields = (task / "stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_body_is_not_worked_on_by_the_threads_that_serve_streams(start_server):
    server = start_server("--backend", "synthetic")
    process = Path(f"/proc/{server.pid}")
    tasks = (process / "task").iterdir()
    streaming = [task for task in tasks if (task / "comm").read_text() == "router\n"]
    assert streaming

    def ticks():
        return sum(map(cpu_ticks, streaming)), cpu_ticks(process)

    before = ticks()
    grammar = {"type": "json", "value": json.dumps({"enum": ["x" * 20] * 250_000})}
    for _ in range(4):
        assert "1048576" in ask(server, GENERATE, grammar=grammar)
    theirs, total = (now - then for now, then in zip(ticks(), before, strict=True))
    assert theirs < total / 2


def padded(route, size):
    return json.dumps(route.body(1)).encode().ljust(size)


def test_a_body_of_exactly_the_limit_is_read(roomy):
    assert roomy.http.post(CHAT.path, content=padded(CHAT, PAYLOAD_LIMIT)).status_code == 200


@pytest.mark.parametrize("announced", [True, False])
@pytest.mark.parametrize("route", [route for route in ROUTES if not route.stream], ids=str)
def test_one_byte_more_is_refused_in_the_apis_format(roomy, route, announced):
    body = padded(route, PAYLOAD_LIMIT + 1)
    response = roomy.http.post(route.path, content=body if announced else iter([body]))
    assert response.status_code == 413
    assert f"{PAYLOAD_LIMIT} bytes (--payload-limit)" in route.ending(413, response.text)
