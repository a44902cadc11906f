"""Adapters by name, through real clients, and what a gateway's endpoint picker sees of them."""

import json
import re
import time
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from tests.operations.clients import metrics
from tests.support.adapters import empty_adapter
from tests.support.server import Server, run_cli
from tgi_trtllm_client import Client, errors

KEY = {"Authorization": "Bearer k"}
HELLO = [{"role": "user", "content": "Hello"}]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return empty_adapter(tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--backend", "synthetic", "--synthetic-step-seconds", 0.01, "--max-batch-size", 1]
    flags += ["--served-model-name", "base", "--api-key", "k", "--max-loras", 3]
    flags += ["--enable-lora", "--lora-modules", f"pirate={folder}", f"org/poet={folder}"]
    with Server(*flags, env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", max_retries=0) as client:
        yield client


def test_openais_client_lists_and_picks_adapters(client):
    listed = [(model.id, getattr(model, "parent", None)) for model in client.models.list()]
    assert listed == [("base", None), ("org/poet", "base"), ("pirate", "base")]
    assert client.models.retrieve("org/poet").id == "org/poet"
    ask = client.chat.completions.create
    assert ask(model="pirate", messages=HELLO, max_tokens=1).model == "pirate"
    with pytest.raises(openai.NotFoundError) as refusal:
        ask(model="gpt-4", messages=HELLO)
    assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize("version", ["", "/versions/1"])
def test_triton_says_that_only_a_model_which_it_has_is_ready(server, version):
    def status(name):
        return server.http.get(f"/v2/models/{name}{version}/ready").status_code

    assert [status(name) for name in ("ensemble", "base", "pirate", "org%2Fpoet")] == [200] * 4
    assert [status(name) for name in ("gpt-4", "%ff")] == [400] * 2


def test_the_sdk_picks_adapters(server):
    client = Client(server.url, headers=KEY)
    assert client.chat(HELLO, max_tokens=1).model == "base"
    assert client.chat(HELLO, max_tokens=1, adapter_id="pirate").model == "pirate"
    with pytest.raises(errors.NotFoundError, match="adapter_id"):
        client.generate("Hello", adapter_id="other")


def test_loading_and_unloading_need_the_key(server, client, folder):
    body = {"lora_name": "new", "lora_path": str(folder)}
    assert [server.http.post(path, json=body).status_code for path in (LOAD, UNLOAD)] == [401] * 2
    lacking = server.http.post(LOAD, json=body | {"lora_path": str(folder.parent)}, headers=KEY)
    assert lacking.status_code == 500
    assert "has no adapter_config.json" in lacking.json()["error"]["message"]
    missing = server.http.post(LOAD, json=body | {"lora_path": str(folder / "no")}, headers=KEY)
    assert missing.status_code == 404 and "There is no folder" in missing.text

    assert server.http.post(LOAD, json=body, headers=KEY).status_code == 200
    assert client.chat.completions.create(model="new", messages=HELLO, max_tokens=1).model == "new"
    assert server.http.post(UNLOAD, json=body, headers=KEY).status_code == 200
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="new", messages=HELLO)


def test_a_pickled_adapter_is_refused_with_the_cure(server, tmp_path):
    folder = empty_adapter(tmp_path)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    body = {"lora_name": "old", "lora_path": str(folder)}
    refusal = server.http.post(LOAD, json=body, headers=KEY)
    assert refusal.status_code == 500
    assert re.search(r"adapter_model\.bin.*save it again", refusal.json()["error"]["message"])


def test_the_routes_are_off_unless_turned_on(folder):
    with Server("--backend", "synthetic", "--lora-adapters", f"a={folder}") as server:
        body = {"lora_name": "a", "lora_path": str(folder), "load_inplace": True}
        for path in (LOAD, UNLOAD):
            assert server.http.post(path, json=body).status_code == 404
            assert path not in server.http.get("/api-doc/openapi.json").json()["paths"]


def test_an_adapter_that_is_refused_stops_the_start(default_model, folder):
    flags = ["--port", 0, "--backend", "synthetic", "--lora-adapters", f"tgi={folder}"]
    result = run_cli("serve", default_model, *flags)
    assert result.returncode == 1
    assert "cannot be one of the base model's" in result.stdout + result.stderr


def picker_view(server):
    """What the endpoint picker reads, by its default names."""
    samples = metrics(server)
    assert samples['vllm:cache_config_info{block_size="",num_gpu_blocks=""}'] == 1
    assert samples["vllm:kv_cache_usage_perc"] == 0
    [lora] = [name for name in samples if name.startswith("vllm:lora_requests_info{")]
    labels = dict(re.findall(r'(\w+)="(.*?)"', lora))
    assert abs(samples[lora] - time.time()) < 600
    assert labels["max_lora"] == "3"
    return [
        (samples[f"vllm:num_requests_{state}"], labels[f"{state}_lora_adapters"])
        for state in ("running", "waiting")
    ]


def wait_for_view(server, expected):
    deadline = time.monotonic() + 30
    while (seen := picker_view(server)) != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    assert seen == expected


def test_a_gateway_sees_the_queue_and_an_urgent_request_passes_it(server, client):
    long = {"messages": HELLO, "max_tokens": 8000, "stream": True}
    # OpenAI's client would wait for the queued stream's headers.
    queued = HTTPConnection("127.0.0.1", server.port)
    with client.chat.completions.create(model="pirate", **long) as first, closing(queued):
        next(first)
        queued.request(
            "POST", "/v1/chat/completions", json.dumps(long | {"model": "org/poet"}), KEY
        )
        wait_for_view(server, [(1, "pirate"), (1, "org/poet")])
        client.chat.completions.create(
            model="base", messages=HELLO, max_tokens=2, extra_body={"priority": -1}
        )
        wait_for_view(server, [(1, "pirate"), (1, "org/poet")])
    wait_for_view(server, [(0, ""), (0, "")])
