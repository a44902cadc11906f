"""`tgi-trtllm bench` against our server, and against a scripted one that misbehaves."""

import json
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import numpy as np
import pytest

from tests.support.server import run_cli
from tgi_trtllm._bench.conversations import conversations
from tgi_trtllm._bench.report import caveats
from tgi_trtllm._bench.result import BenchResult
from tgi_trtllm._bench.run import measure
from tgi_trtllm._bench.target import Target
from tgi_trtllm._bench.worker import Timings
from tgi_trtllm._bench.workload import Workload
from tgi_trtllm._errors import UserError

TOKEN = {"choices": [{"text": "a", "finish_reason": None}]}
LAST_TOKEN = {"choices": [{"text": "a", "finish_reason": "length"}]}
SMALL = Workload(input_tokens=4, output_tokens=3, concurrency=2, requests=5)


def usage(completion_tokens=3, prompt_tokens=4):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return {"choices": [], "usage": counts}


class Scripted(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0, so each answer ends its connection. A number in the script is a pause."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        streamed = body.get("stream")
        self.send_response(self.server.status if streamed else 200)
        self.end_headers()
        if not streamed:
            self.wfile.write(b"{}")
            return
        self.server.seen.append((self.path, self.headers["Authorization"], body))
        self.server.sessions.setdefault(self.headers["X-Session-Id"], []).append(body)
        for step in self.server.script:
            if isinstance(step, dict):
                self.wfile.write(f"data: {json.dumps(step)}\n\n".encode())
            else:
                time.sleep(step)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.status, server.script = [], 200, [TOKEN, TOKEN, LAST_TOKEN, usage()]
        server.sessions = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_requests_are_distinct_and_carry_the_options(scripted):
    workload = Workload(4, 3, concurrency=3, requests=7, temperature=0.7, top_p=0.9, vocab_size=50)
    result = measure(f"{scripted.url}/proxy/v1/", workload, model="m", api_key="k", workers=2)
    assert (result.requests, result.input_tokens, result.output_tokens) == (7, 28, 21)
    prompts = {tuple(body.pop("prompt")) for _, _, body in scripted.seen}
    assert len(prompts) == len(scripted.seen) == 7
    assert all(len(prompt) == 4 and max(prompt) < 50 for prompt in prompts)
    options = {"model": "m", "max_tokens": 3, "ignore_eos": True, "temperature": 0.7, "top_p": 0.9}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    assert scripted.seen == [("/proxy/v1/completions", "Bearer k", options | streaming)] * 7


def test_the_figures_follow_the_servers_pauses(scripted):
    scripted.script = [0.2, TOKEN, TOKEN, 0.3, LAST_TOKEN]
    result = measure(scripted.url, Workload(4, 3, requests=1), model="m")
    assert result.first_token_ms.p50 >= 200
    assert result.latency_ms.p50 >= 500
    decoding = result.latency_ms.p50 - result.first_token_ms.p50
    assert result.per_token_ms.p50 == pytest.approx(decoding / 2)
    assert 0 < result.gap_ms.max <= decoding + 0.01
    assert result.output_tokens_per_second == pytest.approx(3 / result.seconds)


def test_several_tokens_in_an_event_count_by_usage(scripted):
    scripted.script = [TOKEN, LAST_TOKEN, usage()]
    result = measure(scripted.url, SMALL, model="m")
    assert caveats(result) == ["15 tokens came in 10 events"]


@pytest.mark.parametrize(
    ("status", "script", "message"),
    [
        (200, [TOKEN, LAST_TOKEN, usage(2)], "2 tokens came back in place of 3"),
        (200, [TOKEN, LAST_TOKEN], "2 tokens came back in place of 3"),
        (200, [TOKEN, TOKEN, TOKEN], "without a finish reason"),
        (200, [TOKEN, TOKEN, LAST_TOKEN, usage(prompt_tokens=2)], "read 2 of the 4 input tokens"),
        (200, [TOKEN, {"error": {"message": "engine died"}}], "engine died"),
        (200, [{"choices": [1]}], "cannot be read"),
        (429, [{"error": "overloaded"}], "status 429.*overloaded"),
    ],
)
def test_a_failed_or_short_request_fails_the_run(scripted, status, script, message):
    scripted.status, scripted.script = status, script
    with pytest.raises(UserError, match=message):
        measure(scripted.url, SMALL, model="m")


def test_a_silent_server_fails_the_run(scripted):
    scripted.script = [TOKEN, 30]
    with pytest.raises(UserError, match="nothing came for 1 s"):
        measure(scripted.url, SMALL, model="m", timeout=1)


def test_conversations_grow_from_one_system_prompt(scripted):
    scripted.script = [TOKEN, TOKEN, LAST_TOKEN]
    workload = Workload(4, 3, concurrency=2, requests=8, turns=3, system_tokens=10, seed=1)
    result = measure(scripted.url, workload, model="m", workers=2)
    first, scripted.sessions = scripted.sessions, {}
    prompts = sorted(([body["prompt"] for body in turns] for turns in first.values()), key=len)
    assert [list(map(len, turns)) for turns in prompts] == [[14, 21], [14, 21, 28], [14, 21, 28]]
    assert all(new[: len(old)] == old for turns in prompts for old, new in pairwise(turns))
    assert len({tuple(turns[0][:10]) for turns in prompts}) == 1
    assert len({turns[0][10] for turns in prompts}) == 3
    assert result.input_tokens == 161
    [caveat] = caveats(result)
    assert "--enable-prompt-tokens-details" in caveat
    measure(scripted.url, workload, model="m")
    assert scripted.sessions == first


def test_a_later_turn_must_be_read_whole(scripted):
    with pytest.raises(UserError, match="read 4 of the 11 input tokens"):
        measure(scripted.url, replace(SMALL, turns=2), model="m")


def plan(workload):
    return list(conversations(workload, Target("127.0.0.1", "m", None, 1), 0))


def test_starts_and_pauses_are_exponential():
    planned = plan(Workload(4, 3, requests=8000, turns=2, pause=3, request_rate=10, seed=0))
    gaps = np.diff([conversation.start for conversation in planned])
    pauses = np.array([[turn.pause for turn in conversation.turns] for conversation in planned])
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.2, 0.2), rel=0.06)
    assert (pauses[:, 1].mean(), pauses[:, 1].std()) == pytest.approx((3, 3), rel=0.06)
    assert not pauses[:, 0].any()


def test_a_run_waits_for_its_starts_and_pauses(synthetic_server):
    workload = Workload(4, 3, concurrency=2, requests=4, turns=2, pause=0.5, request_rate=2, seed=2)
    late = plan(workload)[1]
    assert late.start > 1, "long enough for a connection to be opened late"
    assert measure(synthetic_server.url, workload).seconds >= late.start + late.turns[1].pause


def test_the_wait_for_a_free_stream_counts_only_under_a_rate(scripted):
    scripted.script = [TOKEN, 0.1, TOKEN, LAST_TOKEN]
    workload = Workload(4, 3, concurrency=1, requests=4)
    closed = measure(scripted.url, workload, model="m")
    paced = measure(scripted.url, replace(workload, request_rate=1e6), model="m")
    assert closed.latency_ms.mean * 4 <= closed.seconds * 1000
    assert paced.first_token_ms.max >= 299


@pytest.mark.parametrize(
    ("first_token", "per_token", "good"),
    [(None, None, None), (150, None, 2), (None, 15, 3), (150, 15, 1), (0, None, 0)],
)
def test_goodput_counts_requests_that_keep_every_limit(first_token, per_token, good):
    workers = [
        Timings(0, 2, first_token=[0.1, 0.1], per_token=[0.01, 0.02], latency=[1, 1]),
        Timings(0, 1, first_token=[0.2, 0.3], per_token=[0.01, 0.01], latency=[1, 1]),
    ]
    workload = Workload(max_first_token_ms=first_token, max_per_token_ms=per_token)
    result = BenchResult.of("m", workload, workers)
    assert (result.good_requests, result.good_requests_per_second) == (good, good and good / 2)


def test_too_few_distinct_prompts_are_refused():
    with pytest.raises(UserError, match="not 100 different prompts"):
        next(Workload(input_tokens=1, requests=100, vocab_size=50).prompts(0))


@pytest.mark.parametrize("chat", [False, True])
def test_lengths_are_exact_on_our_server(synthetic_server, chat):
    result = measure(synthetic_server.url, Workload(200, 9, concurrency=8, chat=chat))
    assert (result.requests, result.input_tokens, result.output_tokens) == (32, 32 * 200, 32 * 9)


def test_a_chats_turns_have_about_the_lengths_asked(synthetic_server):
    workload = Workload(100, 9, concurrency=2, chat=True, system_tokens=50)
    assert measure(synthetic_server.url, workload).input_tokens == 8 * 150
    result = measure(synthetic_server.url, replace(workload, turns=3))
    assert result.input_tokens == pytest.approx(8 * (150 + 259 + 368), rel=0.02)


def test_prefix_hits_are_what_the_engine_reused(server):
    """It reuses whole pages of 16 tokens."""
    result = measure(server.url, Workload(16, 2, requests=4, turns=2, system_tokens=32))
    assert (result.input_tokens, result.cached_input_tokens) == (2 * (48 + 66), 48 + 32 + 48)
    assert not any("cached" in caveat for caveat in caveats(result))


def test_4096_requests_at_once(synthetic_server):
    result = measure(
        synthetic_server.url, Workload(4, 2, concurrency=4096, requests=4096), workers=2
    )
    assert (result.requests, result.output_tokens) == (4096, 8192)


def test_a_sweep_writes_a_table_json_and_a_plot(synthetic_server, tmp_path):
    flags = ["--concurrency", "1,4", "--output-tokens", 8, "--plot", tmp_path / "sweep.svg"]
    run = run_cli("bench", synthetic_server.url, *flags, "--json", "-")
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)["results"]
    assert [(r["workload"]["concurrency"], r["output_tokens"]) for r in results] == [
        (1, 32),
        (4, 128),
    ]
    assert "tokens/s" in run.stderr
    assert "Time to first token" in (tmp_path / "sweep.svg").read_text()


def test_a_sweep_of_rates_shows_cached_input_and_goodput(synthetic_server):
    flags = ["--request-rate", "100,200.5", "--turns", 2, "--requests", 6, "--pause", 0.01]
    run = run_cli("bench", synthetic_server.url, *flags, "--max-per-token-ms", 1e6, "--json", "-")
    assert run.returncode == 0, run.stderr
    figures = [
        (r["workload"]["request_rate"], r["workload"]["concurrency"], r["good_requests"])
        for r in json.loads(run.stdout)["results"]
    ]
    assert figures == [(100, 3, 6), (200.5, 3, 6)]
    assert {"Rate", "Cached", "Goodput"} < set(run.stderr.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--request-rate 0", "a number above 0"),
        ("--request-rate 2,nan", "a number above 0"),
        ("--request-rate 2 --concurrency 1,2", "takes one count"),
        ("--pause 1", "Raise --turns"),
        ("--turns 2 --pause inf", "not a finite number"),
    ],
)
def test_a_load_that_means_nothing_is_refused(synthetic_server, flags, message):
    run = run_cli("bench", synthetic_server.url, *flags.split())
    assert run.returncode != 0
    assert message in run.stderr
