"""A server with several ranks of the embedded engine, and every way in which it can end."""

import ipaddress
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.embedded.checkpoints import save_random
from tests.executor.clients import open_stream
from tests.executor.test_ranks import is_alive
from tests.support.models import copy_tokenizer

EMBEDDED = "--backend", "embedded", "--device", "cpu"
EXIT_SECONDS = 10
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "1, 2, 3,",
    *("Once upon a time, in a town by the sea, " * 3 + end for end in ("a cat", "two old", "it")),
]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = copy_tokenizer(tmp_path_factory.mktemp("ranks"))
    save_random(folder, "llama", vocab_size=49_152, hidden_size=48, num_hidden_layers=1)
    return folder


@pytest.fixture
def start(start_server, tiny_model):
    """Gives the server, and its followers' processes."""

    def start(*flags, model=tiny_model):
        server = start_server("--model-id", model, *EMBEDDED, *flags)
        return server, psutil.Process(server.pid).children(recursive=True)

    return start


def assert_all_end(processes):
    deadline = time.monotonic() + EXIT_SECONDS
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_fails_with(server, followers, reason):
    assert server.wait(EXIT_SECONDS) == 1
    assert reason in server.log and "Traceback" not in server.log, server.log
    assert_all_end(followers)


def test_idle_ranks_sleep_on_loopback_and_ones_death_fails_the_streams(start):
    server, [follower] = start("-tp", 2)
    processes = psutil.Process(server.pid), follower
    for process in processes:
        ours = [one for one in process.net_connections() if one.laddr.port != server.port]
        assert ours and all(ipaddress.ip_address(one.laddr.ip).is_loopback for one in ours)
    before = [sum(process.cpu_times()[:2]) for process in processes]
    time.sleep(1)
    for process, seconds in zip(processes, before, strict=True):
        assert sum(process.cpu_times()[:2]) - seconds < 0.1

    with open_stream(server, 1000) as events:
        follower.kill()
        *_, last = events
    assert "Rank 1 was ended by signal 9" in last["error"]
    assert_fails_with(server, [follower], "Rank 1 was ended by signal 9")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_trained_model_gives_transformers_tokens_under_load(
    start, default_model, reference, ranks
):
    """It has 9 heads and 3 KV heads. Afterwards a rank dies while the server is idle."""
    flags = "--num-shard", ranks, "--max-batch-size", 4, "--max-batch-prefill-tokens", 32
    server, followers = start(*flags, model=default_model)
    assert len(followers) == ranks - 1

    def generate(prompt):
        body = {"inputs": prompt, "parameters": {"max_new_tokens": 6, "details": True}}
        return server.http.post("/generate", json=body).json()["details"]["tokens"]

    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        answers = list(clients.map(generate, PROMPTS))
    for prompt, tokens in zip(PROMPTS, answers, strict=True):
        expected = reference.greedy(prompt, 6)
        assert [token["id"] for token in tokens] == expected.ids
        assert [token["logprob"] for token in tokens] == pytest.approx(expected.logprobs, abs=1e-3)

    followers[-1].kill()
    assert_fails_with(server, followers, "was ended by signal 9")


@pytest.mark.slow
def test_a_hung_rank_trips_the_watchdog(start):
    server, [follower] = start("--num-shard", 2, "--watchdog-timeout", 2)
    with open_stream(server, 1000) as events:
        follower.suspend()
        *_, last = events
    assert "--watchdog-timeout" in last["error"]
    assert_fails_with(server, [follower], "--watchdog-timeout")


@pytest.mark.slow
def test_a_signal_to_every_rank_drains_them(start):
    server, followers = start("--num-shard", 2)
    with open_stream(server, 100) as events:
        os.killpg(server.pid, signal.SIGTERM)
        *_, last = events
    assert last["details"]["generated_tokens"] == 100
    assert server.wait() == 0 and "ERROR" not in server.log, server.log
    assert not any(map(is_alive, followers))


@pytest.mark.slow
def test_killing_the_leader_ends_even_a_rank_that_hangs(start):
    server, [follower] = start("--num-shard", 2)
    follower.suspend()
    server.process.kill()
    assert_all_end([follower])


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["leader", "follower"])
def test_a_rank_that_ends_while_starting_ends_the_other(start_server, tiny_model, victim):
    server = start_server("--model-id", tiny_model, *EMBEDDED, "--num-shard", 2, ready=False)
    server.wait_for_log("first of 2 ranks")
    while not (followers := psutil.Process(server.pid).children()):
        time.sleep(0.01)
    if victim == "leader":
        assert server.stop() == 0, server.log
        assert_all_end(followers)
    else:
        followers[0].kill()
        assert_fails_with(server, followers, "Rank 1 was ended by signal 9")
