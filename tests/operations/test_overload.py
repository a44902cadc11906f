"""The limit on sequences, and the slots of clients that vanish."""

import asyncio
import json

import pytest

from benchmarks.http_client import Connection, allow_many_connections, post
from tests.operations.clients import (
    Call,
    ask,
    connect,
    metrics,
    wait_for_metrics,
    wait_until_idle,
)
from tests.operations.routes import CHAT, CHAT_STREAM, COMPLETIONS, GENERATE, ROUTES

LIMIT = 16


def test_past_the_limit_every_route_says_429_while_the_backend_stands_still(scripted):
    scripted.inject("hang")
    admitted = [Call(scripted, GENERATE, 3) for _ in range(LIMIT)]
    wait_for_metrics(scripted, admitted_sequences=LIMIT)
    for route in ROUTES:
        response = scripted.http.post(route.path, json=route.body(3))
        assert (response.status_code, response.headers["retry-after"]) == (429, "1"), route
        assert "overloaded" in route.ending(429, response.text)
    assert scripted.http.get("/health").status_code == 200
    scripted.recover()
    assert [call.ending() for call in admitted] == [3] * LIMIT


@pytest.mark.parametrize(
    ("route", "options"),
    [
        (CHAT, {"n": 10}),
        (COMPLETIONS, {"n": 2, "best_of": 10}),
        (COMPLETIONS, {"prompt": ["a"] * 10}),
        (COMPLETIONS, {"prompt": ["a"] * 5, "n": 2}),
        (GENERATE, {"best_of": 10}),
    ],
)
def test_a_request_costs_its_sequences(scripted, route, options):
    scripted.inject("hang")
    first = Call(scripted, route, 1, temperature=0.5, **options)
    wait_for_metrics(scripted, admitted_sequences=10)
    assert "overloaded" in ask(scripted, route, temperature=0.5, **options)
    scripted.recover()
    assert isinstance(first.ending(), int)


def test_a_request_that_could_never_fit_is_not_told_to_retry(scripted):
    response = scripted.http.post(CHAT.path, json=CHAT.body(1, n=LIMIT + 1))
    assert response.status_code in (400, 422)
    assert "--max-concurrent-requests" in response.text


def test_a_vanished_client_frees_its_slot_on_every_route_running_or_queued(scripted):
    before = metrics(scripted)
    calls = [Call(scripted, route, 8000) for route in ROUTES]
    wait_for_metrics(scripted, batch_current_size=4, queue_size=len(calls) - 4)
    scripted.inject("hang")
    for call in calls:
        call.vanish()
    cancelled = before["tgi_request_cancelled_total"] + len(calls)
    wait_for_metrics(scripted, admitted_sequences=0, request_cancelled_total=cancelled)
    scripted.recover()
    wait_until_idle(scripted)


@pytest.mark.parametrize(
    ("padding", "extra"),
    [(0, b"\r\n"), (0, b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"), (100_000, b"")],
    ids=["stray line end", "pipelined request", "large body"],
)
def test_a_client_that_leaves_is_noticed_whatever_it_sent(scripted, padding, extra):
    scripted.inject("hang")
    for route in (CHAT, CHAT_STREAM):
        body = json.dumps(route.body(8000)).encode().ljust(padding)
        with connect(scripted) as client:
            client.sendall(post(route.path, body) + extra)
            wait_for_metrics(scripted, admitted_sequences=1)
        wait_for_metrics(scripted, admitted_sequences=0)


def test_the_default_limit_takes_5000_streams_at_once(start_scripted):
    server = start_scripted("--max-batch-size", 1024, faults="hang")
    request = post(CHAT_STREAM.path, json.dumps(CHAT_STREAM.body(1)).encode())

    async def burst():
        connections = await asyncio.gather(*(Connection.open(server.port) for _ in range(5000)))
        responses = asyncio.gather(*(connection.send(request) for connection in connections))
        await asyncio.to_thread(wait_for_metrics, server, admitted_sequences=5000)
        server.recover()
        endings = {CHAT_STREAM.ending(status, body.decode()) for status, body in await responses}
        for connection in connections:
            connection.close()
        return endings

    allow_many_connections()
    assert asyncio.run(burst()) == {1}
