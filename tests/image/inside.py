"""Uses an image as its documentation says, from inside a container of it. See `run`."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE = json.loads(Path("/inspection.json").read_text())["Docker"]["config"]
HEALTH_CHECK = IMAGE["Healthcheck"]["Test"][1:]
# Another address of this machine, which a server that listens on 127.0.0.1 alone does not answer.
OTHER_ADDRESS = "127.0.0.2"


def docker_run(*arguments, **variables):
    """Docker's part: the entry point, and the container's id in HOSTNAME."""
    environment = {**os.environ, "HOSTNAME": "3f9c2a7e41bd", **variables}
    return subprocess.Popen([*IMAGE["Entrypoint"], *arguments], env=environment)


def is_healthy(**variables):
    return (
        subprocess.run(HEALTH_CHECK, env=os.environ | variables, capture_output=True).returncode
        == 0
    )


@contextmanager
def serving(*arguments, **variables):
    assert not is_healthy(**variables)
    server = docker_run(*arguments, **variables)
    try:
        deadline = time.monotonic() + 600
        while not is_healthy(**variables):
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(1)
        yield f"http://{OTHER_ADDRESS}:{variables.get('PORT', 3000)}"
    finally:
        server.terminate()
        status = server.wait(60)
    assert status == 0


def expect_answer(url, backend):
    with urllib.request.urlopen(f"{url}/info") as response:
        assert json.load(response)["backend"] == backend
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = json.dumps({"messages": messages, "max_tokens": 12, "temperature": 0}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, headers)
    with urllib.request.urlopen(request) as response:
        answer = json.load(response)["choices"][0]["message"]["content"]
    assert "Paris" in answer, answer
    print(f"{backend} answered {answer!r}", flush=True)


def check_slim():
    subprocess.run(["gcc", "--version"], check=True, capture_output=True)
    with serving("--model-id", MODEL, PORT="8080") as url:
        expect_answer(url, "embedded")
    refused = docker_run("build-engine", "--model-id", MODEL, "--output", "/engines/m")
    assert refused.wait() == 1


def check_trtllm():
    from tests.trt_engines.machine import gpu_environment

    os.environ |= gpu_environment(["9.0"] * 3)
    packages = subprocess.check_output(["pip", "list", "--format=freeze"], text=True).split()
    assert set(Path("/base-packages.txt").read_text().split()) <= set(packages)
    shipped = [path for path in Path("/opt/tgi-trtllm").rglob("stand_in") if path.is_dir()]
    assert not shipped, shipped
    subprocess.run(["./text-generation-launcher", "--version"], check=True)

    assert docker_run("build-engine", "--model-id", MODEL, "--output", "/engines/m").wait() == 0
    assert docker_run("inspect", "/engines/m").wait() == 0
    with serving("--model-id", "/engines/m", "--tokenizer-name", MODEL) as url:
        expect_answer(url, "executor")
    with serving("--model-id", MODEL, "--backend", "executor", "--num-shard", "3") as url:
        expect_answer(url, "executor")
    assert list(Path("/data/tgi-trtllm").rglob("rank2.engine"))
    with serving(MODEL_ID=MODEL, PORT="8080") as url:
        expect_answer(url, "llmapi")

    suite = ["pytest", "/opt/tgi-trtllm/tests/conformance", "--conformance", "--backend executor"]
    subprocess.run(suite, check=True)


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this by tests/image/run"
    {"slim": check_slim, "trtllm": check_trtllm}[sys.argv[1]]()
