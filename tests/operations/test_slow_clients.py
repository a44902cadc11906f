"""Clients that stop sending or reading are dropped in the end."""

import http.client

import pytest

from benchmarks.http_client import post
from tests.operations.clients import Call, ask, connect, metrics, wait_for_metrics
from tests.operations.routes import CHAT, CHAT_STREAM, GENERATE
from tests.support.server import Server


@pytest.fixture(scope="module")
def impatient():
    flags = ["--client-timeout", 1, "--synthetic-step-seconds", 0.0005]
    with Server("--backend", "synthetic", "--max-total-tokens", 10**6, *flags) as server:
        yield server


def test_connections_that_never_finish_a_request_are_dropped(impatient):
    silent, half_a_head, half_a_body = (connect(impatient) for _ in range(3))
    half_a_head.sendall(b"POST /generate HTTP/1.1\r\nHo")
    half_a_body.sendall(post(CHAT.path, b"{}")[:-1])
    with silent, half_a_head, half_a_body:
        assert silent.recv(1) == half_a_head.recv(1) == b""
        response = http.client.HTTPResponse(half_a_body)
        response.begin()
        assert response.status == 408
        assert "--client-timeout" in CHAT.ending(408, response.read())
        assert half_a_body.recv(1) == b""


def test_a_stalled_reader_is_dropped_and_a_client_that_only_waits_is_not(impatient):
    cancelled = metrics(impatient)["tgi_request_cancelled_total"]
    stalled = Call(impatient, CHAT_STREAM, 900_000, small_window=True)
    assert ask(impatient, GENERATE, 3000) == 3000
    wait_for_metrics(impatient, request_cancelled_total=cancelled + 1, batch_current_size=0)
    with pytest.raises((ConnectionResetError, http.client.IncompleteRead)):
        stalled.ending()


def test_a_reader_whose_socket_is_full_loses_nothing(synthetic_server):
    paused = Call(synthetic_server, CHAT_STREAM, 8000, small_window=True)
    assert ask(synthetic_server, CHAT_STREAM, 8000) == 8000
    assert paused.ending() == 8000


def test_a_head_that_never_ends_is_refused(impatient):
    response = impatient.http.get("/health", headers={"padding": "a" * 200_000})
    assert response.status_code == 431
