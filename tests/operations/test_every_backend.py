"""Load, failure and shutdown on each backend. `executor` and `llmapi` run on stand-ins.

"hang" holds the backend's next step, so that no test depends on how fast the machine is.
"""

import signal

import pytest

from benchmarks.soak import Soak
from tests.operations.backend_servers import BATCH, CONTEXT, LIMIT, Embedded, Executor, LlmApi
from tests.operations.clients import (
    Call,
    ask,
    assert_unhealthy,
    metrics,
    wait_for_metrics,
    wait_until_idle,
)
from tests.operations.fuzz import fuzz
from tests.operations.large_requests import chained_schema, with_schema
from tests.operations.routes import CHAT, CHAT_STREAM, COMPLETIONS, GENERATE, MAIN_ROUTES

LONG = 2000


@pytest.fixture(scope="module", params=[Embedded, Executor, LlmApi])
def running(request, tmp_path_factory):
    """Gives the backend's server, and starts another once a test has ended it."""
    servers = []

    def current():
        if not servers or servers[-1].process.poll() is not None:
            servers.append(request.param(tmp_path_factory.mktemp("backend")))
        return servers[-1]

    yield current
    for server in servers:
        server.kill()


@pytest.fixture
def server(running):
    server = running()
    yield server
    if server.process.poll() is None:
        server.recover()
        wait_until_idle(server)


def test_an_overlong_prompt_is_refused_and_the_next_is_answered(server):
    error = ask(server, GENERATE, prompt=" a" * 3000)
    assert "3000" in error and str(CONTEXT) in error
    assert ask(server, GENERATE, 2, prompt="Hi") == 2


def test_requests_in_one_batch_each_get_their_own_options(server):
    options = [{"temperature": 1, "top_k": 5, "seed": 1}, {"repetition_penalty": 2}, {}]
    bodies = [{"temperature": 0} | each for each in options]

    def texts(calls):
        return [call.json()["choices"][0]["text"] for call in calls]

    alone = texts(Call(server, COMPLETIONS, 8, **body) for body in bodies)
    server.inject("hang")
    calls = [Call(server, COMPLETIONS, 8, **body) for body in bodies]
    wait_for_metrics(server, admitted_sequences=len(calls))
    server.recover()
    assert texts(calls) == alone


def test_generation_does_not_outlive_its_client(server):
    calls = [Call(server, route, LONG) for route in MAIN_ROUTES]
    wait_for_metrics(server, batch_current_size=BATCH, queue_size=len(calls) - BATCH)
    server.inject("hang")
    for call in calls:
        call.vanish()
    wait_for_metrics(server, admitted_sequences=0)
    before = steps(server)
    server.recover()
    wait_until_idle(server)
    assert steps(server) - before < 50


def steps(server):
    counts = metrics(server).items()
    return sum(count for name, count in counts if name.startswith("tgi_batch_inference_count"))


def test_the_queue_has_a_bound(server):
    server.inject("hang")
    admitted = [Call(server, GENERATE, 5) for _ in range(LIMIT)]
    wait_for_metrics(server, admitted_sequences=LIMIT)
    for _ in range(50 - LIMIT):
        assert server.http.post(GENERATE.path, json=GENERATE.body(LONG)).status_code == 429
    assert server.http.get("/health").status_code == 200
    server.recover()
    assert [call.ending() for call in admitted] == [5] * LIMIT


def test_a_reader_that_pauses_holds_up_no_other_and_loses_nothing(server):
    paused = Call(server, CHAT_STREAM, 100, small_window=True)
    others = [Call(server, CHAT_STREAM, 10) for _ in range(19)]
    assert [call.ending() for call in others] == [10] * 19
    assert paused.ending() == 100


def test_no_request_is_lost_among_vanishing_and_malformed_ones(server):
    soak = Soak(server, streams=8, requests=100, longest_visit=0.05)
    soak.run()
    assert soak.faults == []


def test_no_odd_request_harms_the_backend(server):
    assert fuzz(server, cases=100, tokens=4)[200] > 0


@pytest.mark.parametrize(
    "wanted",
    [chained_schema(500), *(chained_schema(links, by_anchor=True) for links in (200, 1500))],
)
def test_a_deep_schema_overflows_no_stack(server, wanted):
    assert server.http.post(CHAT.path, json=with_schema(wanted)).status_code in (200, 400)
    assert ask(server) == 2


def test_sigterm_lets_a_running_stream_finish(server):
    stream = Call(server, CHAT_STREAM, 300)
    wait_for_metrics(server, batch_current_size=1)
    server.inject("hang")
    server.signal(signal.SIGTERM)
    server.wait_for_log("Shutting down")
    assert "shutting down" in ask(server)
    server.recover()
    assert stream.ending() == 300
    assert server.wait() == 0


def test_a_failing_engine_ends_every_request_and_then_the_process(server):
    calls = [Call(server, route, LONG) for route in MAIN_ROUTES]
    wait_for_metrics(server, batch_current_size=BATCH, queue_size=len(calls) - BATCH)
    server.break_engine()
    for call in calls:
        assert isinstance(call.ending(), str)
    server.wait_for_log("The backend failed", timeout=10)
    assert_unhealthy(server)
    assert server.wait(10) == 1
