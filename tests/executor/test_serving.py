"""What the executor backend does with different engines, and when the Executor fails."""

import json
import re

import pytest

from tests.executor.clients import generate, open_stream
from tests.executor.stand_in import ROOT, echo_engine, set_fault
from tests.trt_engines.folders import WITH_LORA


@pytest.fixture
def serve(start_server, tmp_path, machine):
    def start(*flags, **build_config):
        engine = echo_engine(tmp_path / "engine", **build_config)
        return start_server("--model-id", engine, *flags, env=machine)

    return start


def test_tgis_own_command_line_serves_every_eos_of_the_generation_config(
    start_server, tmp_path, machine
):
    engine = echo_engine(tmp_path / "engine", **WITH_LORA)
    (engine / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 1, 0]}))
    flags = ["--executor-worker", "/usr/local/tgi/bin/executorWorker", "--cuda-memory-fraction", 1]
    server = start_server("--model-id", engine, *flags, "--enable-lora", env=machine)
    for eos in ("<|im_end|>", "<|im_start|>", "<|endoftext|>"):
        answer = generate(server, f"tick{eos}").json()
        assert (answer["generated_text"], answer["details"]["finish_reason"]) == (
            "tick",
            "eos_token",
        )
        assert answer["details"]["tokens"][-1]["text"] == eos

    # With no limit the answer runs until the context is full, in several segments.
    usage = server.http.post("/v1/completions", json={"prompt": "tick", "max_tokens": None}).json()
    assert usage["usage"]["total_tokens"] == 8192

    # The table in the docs is this backend's own declaration.
    declared = server.http.get("/info").json()["capabilities"]
    rows = re.findall(
        r"^\|.*`(\w+)` \|.*?\| (.*?) \|.*\|$", (ROOT / "docs/backends.md").read_text(), re.M
    )
    documented = {name: not cell.startswith("no") for name, cell in rows if name in declared}
    assert documented == {name: bool(value) for name, value in declared.items()}
    assert server.stop() == 0


def test_limits_shrink_to_a_small_cache_and_a_full_sequence_still_runs(serve):
    server = serve("--max-batch-total-tokens", 512)
    info = server.http.get("/info").json()
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (479, 480)
    assert "holds 512 tokens" in server.log
    for length in (1, 479):
        body = {"prompt": [100] * length, "max_tokens": 480 - length}
        assert server.http.post("/v1/completions", json=body).json()["usage"]["total_tokens"] == 480


def test_without_paged_context_a_prompt_must_fit_one_pass(serve):
    server = serve(max_num_tokens=64, plugin_config={"use_paged_context_fmha": False})
    for length, status in ((64, 200), (65, 400)):
        body = {"prompt": [100] * length, "max_tokens": 3000}
        assert server.http.post("/v1/completions", json=body).status_code == status


def test_an_eagle_engine_refuses_what_its_decoder_would_ignore(serve):
    server = serve(speculative_decoding_mode=32, max_draft_len=3)
    details = generate(server, max_new_tokens=10).json()["details"]
    assert [token["logprob"] for token in details["tokens"]] == [None] * 10
    refused = {
        "temperature": 0.5,
        "repetition_penalty": 1.5,
        "min_new_tokens": 2,
        "grammar": {"type": "regex", "value": "a"},
    }
    for name, value in refused.items():
        response = generate(server, **{name: value})
        assert response.status_code == 422, name
    assert re.search(r"tgi_draft_accepted_tokens_total 7\b", server.http.get("/metrics").text)


def test_one_failed_pass_is_survived_and_a_lost_gpu_ends_the_server(serve, tmp_path):
    server = serve(step_seconds=0.01)
    for fault in ("fail-once", "fail"):
        assert generate(server).status_code == 200
        with open_stream(server, 5000) as events:
            set_fault(tmp_path / "engine", fault)
            *_, last = events
        assert "injected fault" in last["error"] and "stack frame" not in last["error"]
    assert server.wait() == 1
    assert "the forward pass keeps failing" in server.log


def test_a_hung_pass_ends_the_server(serve, tmp_path):
    server = serve("--watchdog-timeout", 2, step_seconds=0.01)
    with open_stream(server, 5000) as events:
        set_fault(tmp_path / "engine", "hang")
        *_, last = events
    assert "error" in last
    assert server.wait() == 1
