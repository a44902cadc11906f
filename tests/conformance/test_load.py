"""Limits, and clients that leave."""

import re

import pytest


def test_a_prompt_that_is_too_long_is_refused_and_the_next_is_answered(backend):
    limit = backend.info["max_input_tokens"]
    response = backend.http.post("/v1/completions", json={"prompt": [100] * (limit + 1)})
    assert response.status_code == 400
    assert str(limit + 1) in response.text
    assert len(backend.generate("Hi", 1).ids) == 1


def test_a_token_outside_the_vocabulary_never_reaches_the_model(backend):
    prompt = [100, backend.info["vocab_size"]]
    assert backend.http.post("/v1/completions", json={"prompt": prompt}).status_code == 400
    assert len(backend.generate("Hi", 1).ids) == 1


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_frees_its_slot_and_its_cache(backend, streamed):
    backend.idle()
    steps = backend.metrics()["generated_tokens_total"]
    tokens = backend.info["max_total_tokens"] - 8
    options = {"prompt": "Hi", "max_tokens": tokens, "ignore_eos": True, "stream": streamed}
    with backend.open_request("/v1/completions", **options):
        busy = backend.metrics_when(lambda now: now["batch_current_max_tokens"] > 0)
        assert busy["batch_current_max_tokens"] <= busy["batch_max_total_tokens"]
    assert backend.idle()["generated_tokens_total"] - steps < tokens / 2


def test_the_inference_gateway_finds_what_its_protocol_asks_for(backend):
    backend.idle()
    with backend.open_request("/v1/completions", prompt="Hi", max_tokens=1000, ignore_eos=True):
        busy = backend.metrics_when(
            lambda now: now["batch_current_size"] and now["batch_current_max_tokens"]
        )
        found = re.findall(r"^vllm:(\w+)(\S*) (\S+)$", backend.http.get("/metrics").text, re.M)
    values = {name: float(value) for name, _, value in found}
    labels = {name: dict(re.findall(r'(\w+)="(.*?)"', text)) for name, text, _ in found}
    assert (values["num_requests_running"], values["num_requests_waiting"]) == (1, 0)
    assert 0 < values["kv_cache_usage_perc"] <= 1
    size, blocks = (
        int(labels["cache_config_info"][key]) for key in ("block_size", "num_gpu_blocks")
    )
    assert size * blocks == busy["batch_max_total_tokens"]
    adapters = labels["lora_requests_info"]
    assert adapters == {"max_lora": "0", "running_lora_adapters": "", "waiting_lora_adapters": ""}


def test_more_than_a_batch_waits_and_can_leave_the_line(backend):
    batch = backend.info["max_batch_size"]
    options = {"prompt": "Hi", "max_tokens": 1000, "ignore_eos": True, "temperature": 1}
    sizes = [min(64, batch + 8 - start) for start in range(0, batch + 8, 64)]
    connections = [backend.open_request("/v1/completions", n=n, **options) for n in sizes]
    try:
        now = backend.metrics_when(
            lambda now: (
                now["batch_current_size"] > 0
                and now["queue_size"] + now["batch_current_size"] == batch + 8
            )
        )
        assert now["queue_size"] >= 8
    finally:
        for connection in connections:
            connection.close()
    backend.idle()
    assert len(backend.generate("Hi", 1).ids) == 1
