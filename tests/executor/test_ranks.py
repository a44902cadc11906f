"""Two ranks under real Open MPI."""

import os
import signal
import time

import psutil
import pytest

from tests.executor.clients import generate, open_stream
from tests.executor.stand_in import echo_engine
from tests.support.server import run_cli

STEP_SECONDS = 0.05


class Ranks:
    def __init__(self, server):
        self.server = server
        [self.mpirun] = psutil.Process(server.pid).children()
        by_rank = {p.environ()["OMPI_COMM_WORLD_RANK"]: p for p in self.mpirun.children()}
        self.leader, self.follower = by_rank["0"], by_rank["1"]

    def assert_all_end(self):
        deadline = time.monotonic() + 30
        for process in (self.mpirun, self.leader, self.follower):
            while is_alive(process):
                assert time.monotonic() < deadline, self.server.log
                time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def engine(tmp_path):
    return echo_engine(tmp_path / "engine", STEP_SECONDS, ranks=2)


@pytest.fixture
def ranks(start_server, engine, machine):
    return Ranks(start_server("--model-id", engine, env=machine))


def test_the_ranks_are_unbound_and_drain_for_ten_seconds(ranks):
    server = ranks.server
    assert generate(server).json()["generated_text"] == "tick tocktick"
    for rank in (ranks.leader, ranks.follower):
        for thread in rank.threads():
            assert os.sched_getaffinity(thread.id) == os.sched_getaffinity(0)
    assert os.getpgid(ranks.mpirun.pid) != os.getpgid(server.pid)
    supervisor = psutil.Process(server.pid)
    assert not any("libmpi" in region.path for region in supervisor.memory_maps())
    for process in (supervisor, ranks.leader, ranks.follower):
        ports = {c.laddr.port for c in process.net_connections() if c.status == "LISTEN"}
        assert (server.port in ports) == (process is ranks.leader)

    tokens = round(10.5 / STEP_SECONDS)
    with open_stream(server, tokens) as events:
        # To the whole group, as a terminal or a service manager would.
        os.killpg(server.pid, signal.SIGTERM)
        *_, last = events
    assert (last["details"]["finish_reason"], last["details"]["generated_tokens"]) == (
        "length",
        tokens,
    )
    assert server.wait() == 0, server.log
    ranks.assert_all_end()


def test_a_dead_follower_fails_the_streams_and_ends_every_rank(ranks):
    with open_stream(ranks.server, 5000) as events:
        ranks.follower.kill()
        *_, last = events
    assert "rank 1 died" in last["error"]
    assert ranks.server.wait() != 0
    ranks.assert_all_end()


@pytest.mark.parametrize("victim", ["leader", "supervisor"])
def test_nothing_outlives_the_leader_or_the_supervisor(ranks, victim):
    (ranks.leader if victim == "leader" else ranks.server.process).kill()
    assert ranks.server.wait() != 0
    ranks.assert_all_end()


def test_a_rank_that_cannot_start_ends_them_all_with_its_reason(engine, machine):
    result = run_cli("serve", "--port", 0, engine, env={**machine, "STAND_IN_VERSION": "1.1.0"})
    assert result.returncode != 0
    assert "the installed TensorRT-LLM is 1.1.0" in result.stderr


@pytest.mark.parametrize("moment", ["Starting 2 ranks", "(?i)listening on"])
def test_a_signal_while_starting_stops_everything_quietly(start_server, engine, machine, moment):
    server = start_server("--model-id", engine, env=machine, ready=False)
    server.wait_for_log(moment)
    started = psutil.Process(server.pid).children(recursive=True)
    assert server.stop() == 0, server.log
    assert not any(map(is_alive, started))
