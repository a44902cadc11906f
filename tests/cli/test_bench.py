"""`tgi-trtllm bench` against our server, and against a scripted one that misbehaves."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.server import run_cli
from tgi_trtllm._bench.report import caveats
from tgi_trtllm._bench.run import measure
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


def test_too_few_distinct_prompts_are_refused():
    with pytest.raises(UserError, match="not 100 different prompts"):
        next(Workload(input_tokens=1, requests=100, vocab_size=50).prompts(0))


@pytest.mark.parametrize("chat", [False, True])
def test_lengths_are_exact_on_our_server(synthetic_server, chat):
    result = measure(synthetic_server.url, Workload(200, 9, concurrency=8, chat=chat))
    assert (result.requests, result.input_tokens, result.output_tokens) == (32, 32 * 200, 32 * 9)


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
