"""Replicas behind the shipped nginx configuration: affinity, failover and a full fleet."""

import contextlib
import itertools
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.operations.clients import Call, ask, metrics, wait_for_metrics, wait_until_idle
from tests.operations.faulty import FaultyServer
from tests.operations.routes import CHAT, CHAT_STREAM, GENERATE, MAIN_ROUTES, ROUTES
from tests.support.nginx import NGINX, nginx

LIMIT = 4
SESSIONS = [f"conversation-{n}" for n in range(60)]
LIMITED = ["--max-concurrent-requests", LIMIT, "--max-batch-size", 1]

pytestmark = pytest.mark.skipif(not NGINX, reason="needs nginx")


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        folders = [tmp_path_factory.mktemp("replica") for _ in range(3)]
        fleet = [stack.enter_context(FaultyServer(f, *LIMITED, ready=False)) for f in folders]
        for replica in fleet:
            replica.wait_ready()
        yield fleet


@pytest.fixture
def fleet(shared_fleet):
    yield shared_fleet
    for replica in shared_fleet:
        replica.recover()
        wait_until_idle(replica)


@pytest.fixture
def proxy_for(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *ports: stack.enter_context(nginx(tmp_path, ports))


@pytest.fixture
def dead_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


def ports(replicas):
    return [replica.port for replica in replicas]


def tried(proxy, session, header="x-session-id", route=CHAT):
    """The ports that an answered request went to, in order."""
    response = proxy.http.post(route.path, json=route.body(2), headers={header: session})
    assert route.ending(response.status_code, response.text) == 2
    return [int(address.split(":")[1]) for address in response.headers["tried"].split(",")]


def homes(proxy, **options):
    return {session: tried(proxy, session, **options)[-1] for session in SESSIONS}


def session_of(proxy, port):
    return next(session for session in SESSIONS if tried(proxy, session)[0] == port)


def fill(replica):
    replica.inject("hang")
    calls = [Call(replica, GENERATE, 2) for _ in range(LIMIT)]
    wait_for_metrics(replica, admitted_sequences=LIMIT)
    return calls


def drain(replica):
    replica.signal(signal.SIGTERM)
    wait_for_metrics(replica, ready=0)


def test_a_conversation_stays_on_one_replica(fleet, proxy_for):
    proxy = proxy_for(*ports(fleet))
    first = homes(proxy)
    assert set(first.values()) == set(ports(fleet))
    for header in ("X-Session-Id", "x-claude-code-session-id", "session-id"):
        assert homes(proxy, header=header, route=CHAT_STREAM) == first


def test_other_requests_go_to_the_least_busy_replica(fleet, proxy_for):
    proxy = proxy_for(*ports(fleet))
    held = []
    for replica in fleet:
        replica.inject("hang")
        held.append(Call(proxy, CHAT_STREAM, 2))
        wait_for_metrics(replica, admitted_sequences=1)
    fleet[1].recover()
    assert held[1].ending() == 2
    assert [tried(proxy, "") for _ in range(4)] == [[fleet[1].port]] * 4
    for call in held:
        call.vanish()


def test_only_a_full_replicas_conversations_move_and_they_come_back(fleet, proxy_for):
    proxy, full = proxy_for(*ports(fleet)), fleet[0]
    before = homes(proxy)
    calls = fill(full)
    during = homes(proxy)
    assert all((during[s] != before[s]) == (before[s] == full.port) for s in SESSIONS)
    assert homes(proxy) == during
    full.recover()
    assert [call.ending() for call in calls] == [2] * LIMIT
    assert homes(proxy) == before


def test_a_killed_replicas_requests_and_conversations_move(fleet, proxy_for, start_scripted):
    victim = start_scripted(*LIMITED)
    proxy = proxy_for(victim.port, *ports(fleet[:2]))
    before, session = homes(proxy), session_of(proxy, victim.port)
    victim.inject("hang")
    with ThreadPoolExecutor(LIMIT) as threads:
        unanswered = [threads.submit(tried, proxy, session) for _ in range(LIMIT)]
        wait_for_metrics(victim, admitted_sequences=LIMIT)
        victim.kill()
    after = homes(proxy)
    assert [call.result() for call in unanswered] == [[victim.port, after[session]]] * LIMIT
    assert all((after[s] != before[s]) == (before[s] == victim.port) for s in SESSIONS)


def test_a_killed_replicas_streams_move_if_they_have_no_token_yet(fleet, proxy_for, start_scripted):
    victim, streams = start_scripted(), [route for route in ROUTES if route.stream]
    proxy = proxy_for(victim.port, *ports(fleet))
    session = session_of(proxy, victim.port)
    victim.inject("hang")
    with ThreadPoolExecutor(len(streams)) as threads:
        queued = [threads.submit(tried, proxy, session, route=route) for route in streams]
        wait_for_metrics(victim, admitted_sequences=len(streams))
        victim.kill()
    for first, *_, last in (call.result() for call in queued):
        assert first == victim.port and last in ports(fleet)


def test_a_draining_replica_finishes_its_queue_and_is_passed_over(fleet, proxy_for, start_scripted):
    leaving, other = start_scripted(*LIMITED), fleet[0]
    proxy = proxy_for(leaving.port, other.port)
    sessions = [session_of(proxy, replica.port) for replica in (leaving, other)]
    leaving.inject("hang")
    with ThreadPoolExecutor(2) as threads:
        queued = [threads.submit(tried, proxy, sessions[0], route=r) for r in (CHAT, CHAT_STREAM)]
        wait_for_metrics(leaving, admitted_sequences=2)
        drain(leaving)
        assert tried(proxy, sessions[0]) == [leaving.port, other.port]
        held = fill(other)
        for session in sessions:
            assert_overloaded(proxy, CHAT, session)
        leaving.recover()
    assert [call.result() for call in queued] == [[leaving.port]] * 2
    for call in held:
        call.vanish()


def test_a_silent_machine_is_passed_over(fleet, proxy_for):
    """A listener whose backlog is full drops connection attempts, as a lost machine does."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as silent:
        port = silent.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):
            proxy = proxy_for(port, fleet[0].port)
            assert tried(proxy, session="") == [port, fleet[0].port]


def assert_overloaded(proxy, route, session, **options):
    body, headers = route.body(2, **options), {"x-session-id": session}
    response = proxy.http.post(route.path, json=body, headers=headers)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1"), route
    assert response.headers["content-type"] == "application/json"
    assert "overloaded" in route.ending(429, response.text)


@pytest.mark.parametrize("one_is_down", [False, True])
def test_a_full_fleet_answers_429(fleet, proxy_for, dead_port, one_is_down):
    proxy = proxy_for(*ports(fleet[:2]), dead_port if one_is_down else fleet[2].port)
    held = [call for replica in fleet for call in fill(replica)]
    for route, session in itertools.product(ROUTES, ["", *SESSIONS[:12]]):
        assert_overloaded(proxy, route, session)
    for session in SESSIONS[:6]:
        assert_overloaded(proxy, CHAT, session, prompt="ferry " * 200_000)
    for call in held:
        call.vanish()


def test_a_fleet_that_is_down_answers_503(proxy_for, dead_port):
    proxy = proxy_for(dead_port)
    for route in ROUTES:
        response = proxy.http.post(route.path, json=route.body(2))
        assert response.status_code == 503
        assert route.ending(503, response.text) == "No replica is available"


def test_a_rolling_restart_loses_no_request(start_server, proxy_for):
    flags, tokens = ["--backend", "synthetic", "--synthetic-step-seconds", 0.02], 15
    replicas = [start_server(*flags) for _ in range(2)]
    proxy, done = proxy_for(*ports(replicas)), threading.Event()

    def client(route):
        return [ask(proxy, route, tokens) for _ in iter(done.is_set, True)]

    def wait_for_answers(replica):
        deadline = time.monotonic() + 30
        while metrics(replica)["tgi_request_success"] < 5:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    with ThreadPoolExecutor(12) as threads:
        clients = [threads.submit(client, route) for route in MAIN_ROUTES * 2]
        try:
            for old in replicas:
                wait_for_answers(old)
                assert old.stop() == 0
                wait_for_answers(start_server(*flags, "--port", old.port))
        finally:
            done.set()
    assert set(itertools.chain(*(client.result() for client in clients))) == {tokens}
