"""SIGTERM drains; the grace period and a second signal bound the wait."""

import signal

import pytest

from benchmarks.http_client import post
from tests.operations.clients import Call, ask, connect, wait_for_metrics
from tests.operations.routes import GENERATE, MAIN_ROUTES, ROUTES


def test_sigterm_refuses_new_work_and_finishes_running_and_queued_requests(start_scripted):
    server = start_scripted("--max-batch-size", 8, faults="hang")
    calls = [Call(server, route, 30) for route in ROUTES]
    wait_for_metrics(server, admitted_sequences=len(calls))
    idle, half_a_head, half_a_body = (connect(server) for _ in range(3))
    half_a_head.sendall(b"POST /generate HTTP/1.1\r\nHo")
    half_a_body.sendall(post("/generate", b"{}")[:-1])

    server.signal(signal.SIGTERM)
    server.wait_for_log("Shutting down")
    assert server.http.get("/health").status_code == 503
    assert server.http.get("/health/live").status_code == 200
    refusal = server.http.post("/generate", json=GENERATE.body(1))
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    for route in ROUTES:
        assert "shutting down" in ask(server, route)

    server.recover()
    assert [call.ending() for call in calls] == [30] * len(calls)
    # Far less than the grace period: connections with no admitted request hold nothing up.
    assert server.wait(20) == 0
    assert "Traceback" not in server.log
    for connection in (idle, half_a_head, half_a_body):
        connection.close()


def test_requests_that_outlast_the_grace_period_get_an_error(start_scripted):
    server = start_scripted("--graceful-termination-timeout", 0.1)
    calls = [Call(server, route, 8000) for route in MAIN_ROUTES]
    wait_for_metrics(server, batch_current_size=len(calls))
    server.signal(signal.SIGINT)
    for call in calls:
        assert "shut down" in call.ending()
    assert server.wait(10) == 0


def test_a_second_signal_ends_the_process_at_once_even_with_the_gil_held(start_scripted):
    server = start_scripted(faults="hold-gil")
    call = Call(server, GENERATE, 10)
    wait_for_metrics(server, batch_current_size=1)
    server.signal(signal.SIGTERM)
    server.wait_for_log("Shutting down")
    server.signal(signal.SIGINT)
    assert server.wait(10) == 128 + signal.SIGINT
    call.vanish()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_a_server_that_is_loading(start_scripted, number):
    server = start_scripted(faults="load", ready=False)
    server.wait_for_log("Loading the")
    server.signal(number)
    assert server.wait(10) == 0
    assert "Traceback" not in server.log
