"""The probes tell the truth, and a dead or hung backend ends every request and then the process."""

import time

import pytest

from tests.operations.clients import Call, ask, assert_unhealthy, metrics, wait_for_metrics
from tests.operations.routes import CHAT, GENERATE, GENERATE_STREAM, ROUTES
from tests.support.models import DEFAULT_MODEL
from tests.support.server import run_cli

READINESS = ["/health", "/health/ready", "/ping", "/"]
EXIT_SECONDS = 10


def statuses(server, paths):
    return {server.http.get(path).status_code for path in paths}


def test_a_loading_server_is_alive_but_not_ready(start_scripted):
    server = start_scripted(faults="load", ready=False)
    server.wait_listening()
    assert statuses(server, ["/health/live", "/v2/health/live", "/metrics"]) == {200}
    assert statuses(server, [*READINESS, "/info"]) == {503}
    assert statuses(server, ["/v2/health/ready"]) == {400}
    assert server.http.get("/health").json() == {"error": "unhealthy", "error_type": "healthcheck"}
    assert metrics(server)["tgi_ready"] == 0
    for route in ROUTES:
        assert "still loading" in ask(server, route)

    server.recover()
    server.wait_ready()
    assert statuses(server, [*READINESS, "/v2/health/ready", "/health/live", "/info"]) == {200}
    assert ask(server) == 2


@pytest.mark.parametrize("flag", ["--port", "--prometheus-port"])
def test_a_taken_port_fails_before_the_model_is_loaded(scripted, flag):
    result = run_cli("serve", "--model-id", DEFAULT_MODEL, "--port", 0, flag, scripted.port)
    assert result.returncode == 1
    assert f"Port {scripted.port} is already in use" in result.stderr and flag in result.stderr
    assert "Loading" not in result.stderr


def test_requests_that_the_backend_fails_end_in_an_api_error_and_harm_no_other(scripted):
    scripted.inject("hang")
    calls = [Call(scripted, route, 2000) for route in ROUTES]
    wait_for_metrics(scripted, admitted_sequences=len(calls))
    scripted.inject("fail-requests")
    for call in calls:
        assert "injected fault" in call.ending()
    scripted.recover()
    assert [ask(scripted, route, 3) for route in ROUTES] == [3] * len(ROUTES)


def test_a_dead_backend_ends_all_requests_and_the_process_though_its_shutdown_hangs(start_scripted):
    server = start_scripted("--max-batch-size", len(ROUTES))
    running_and_queued = [Call(server, route, 8000) for route in ROUTES * 2]
    wait_for_metrics(server, batch_current_size=len(ROUTES), queue_size=len(ROUTES))

    server.inject("fail stay")
    server.wait_for_log("The backend failed")
    failed = time.monotonic()
    for call in running_and_queued:
        assert "injected fault" in call.ending()
    assert_unhealthy(server)
    assert server.wait(failed + EXIT_SECONDS - time.monotonic()) == 1


def test_the_watchdog_ends_a_backend_that_hangs_with_the_gil_held(start_scripted):
    server = start_scripted("--watchdog-timeout", 0.5, faults="hold-gil")
    calls = [Call(server, route, 10) for route in (GENERATE_STREAM, CHAT)]
    for call in calls:
        assert "--watchdog-timeout" in call.ending()
    assert_unhealthy(server)
    assert server.wait(EXIT_SECONDS) == 1


def test_slow_steps_are_no_hang_however_long_they_take_together(start_scripted):
    server = start_scripted("--watchdog-timeout", 2, faults="slow")
    assert ask(server, GENERATE, 9) == 9
    assert statuses(server, READINESS) == {200}


def test_http_needs_no_gil(start_scripted):
    server = start_scripted(faults="hold-gil")
    waiting = Call(server, GENERATE, 10)
    wait_for_metrics(server, batch_current_size=1)
    assert statuses(server, ["/health", "/info", "/v1/models"]) == {200}
    assert server.http.post("/chat_tokenize", json=CHAT.body(1)).status_code == 200
    assert "top_p" in ask(server, CHAT, top_p=7)
    waiting.vanish()
    wait_for_metrics(server, admitted_sequences=0)
