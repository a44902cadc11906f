"""What /metrics counts, and that real Prometheus can answer the dashboard's queries from it."""

import contextlib
import json
import math
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from tests.operations.clients import Call, ask, free_port, metrics, wait_for_metrics
from tests.operations.routes import CHAT, GENERATE

DASHBOARD = Path(__file__).parents[2] / "deploy/grafana/dashboard.json"
# What TGI's own dashboard reads, less the panels for its batch's concat, filter and decode phases.
TGI_SERIES = [
    "tgi_batch_current_max_tokens",
    "tgi_batch_current_size",
    'tgi_batch_forward_duration_bucket{method="decode"}',
    'tgi_batch_inference_duration_bucket{method="decode"}',
    'tgi_batch_inference_duration_bucket{method="prefill"}',
    "tgi_queue_size",
    "tgi_request_count",
    "tgi_request_duration_bucket",
    'tgi_request_failure{err="validation"}',
    "tgi_request_generated_tokens_bucket",
    "tgi_request_input_length_bucket",
    "tgi_request_mean_time_per_token_duration_bucket",
    "tgi_request_queue_duration_bucket",
    "tgi_request_skipped_tokens_bucket",
    "tgi_request_success",
]


def metrics_port(server):
    return int(server.wait_for_log(r"Metrics at http://127.0.0.1:(\d+)")[1])


def test_requests_and_tokens_are_counted_once(scripted):
    before = metrics(scripted)
    assert ask(scripted, GENERATE, 5, prompt="one two three") == 5
    assert "top_p" in ask(scripted, CHAT, top_p=7)
    wait_for_metrics(scripted, request_success=before["tgi_request_success"] + 1)
    expected = {
        "tgi_request_count": 2,
        'tgi_request_failure{err="validation"}': 1,
        'tgi_http_responses_total{route="/generate",status="200"}': 1,
        "tgi_request_duration_count": 1,
        "tgi_request_input_length_sum": 3,
        "tgi_request_max_new_tokens_sum": 5,
        "tgi_request_generated_tokens_sum": 5,
        "tgi_time_to_first_token_seconds_count": 1,
        "tgi_inter_token_latency_seconds_count": 4,
        "tgi_prompt_tokens_total": 3,
        "tgi_prefix_cache_hit_tokens_total": 1,
        "tgi_generated_tokens_total": 5,
        "tgi_draft_tokens_total": 20,
        "tgi_draft_accepted_tokens_total": 5,
    }
    after = metrics(scripted)
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected


def test_gauges_show_the_backends_state(scripted):
    call = Call(scripted, CHAT, 8000, n=2)
    wait_for_metrics(
        scripted,
        batch_current_size=2,
        queue_size=0,
        kv_cache_usage_ratio=0.5,
        batch_max_total_tokens=64,
        preemptions_total=7,
        max_concurrent_requests=16,
    )
    call.vanish()


def test_the_prometheus_port_serves_nothing_else(scripted):
    url = f"http://127.0.0.1:{metrics_port(scripted)}"
    assert scripted.http.post(f"{url}/generate", json=GENERATE.body(1)).status_code == 404


@contextlib.contextmanager
def prometheus(folder, target_port):
    job = {"job_name": "llm", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
    config = folder / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "100ms"}, "scrape_configs": [job]}))
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}"]
    process = subprocess.Popen(["prometheus", *flags, f"--web.listen-address={address}"])
    with process, httpx.Client(base_url=f"http://{address}", trust_env=False) as client:
        try:
            yield client
        finally:
            process.kill()


def has_value(client, query):
    try:
        response = client.get("/api/v1/query", params={"query": query})
    except httpx.ConnectError:
        return False
    assert response.status_code in (200, 503), response.text
    samples = response.json()["data"]["result"] if response.is_success else []
    return any(math.isfinite(float(sample["value"][1])) for sample in samples)


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")
def test_prometheus_answers_every_query_of_the_dashboards(scripted, tmp_path):
    panels = json.loads(DASHBOARD.read_text())["panels"]
    unanswered = TGI_SERIES + [
        target["expr"].replace("$job", "llm").replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    ]
    deadline = time.monotonic() + 45
    with prometheus(tmp_path, metrics_port(scripted)) as client:
        while unanswered and time.monotonic() < deadline:
            assert ask(scripted) == 2
            time.sleep(0.2)
            unanswered = [query for query in unanswered if not has_value(client, query)]
    assert not unanswered
