"""The command as a user meets it."""

import json
import re
import signal
import socket
import sys
import threading
from pathlib import Path

import psutil
import pytest

from tests.cli.folders import write_model
from tests.cli.hub import Hub
from tests.support.server import COMMAND, Server, run_cli

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


def listening_addresses(server):
    connections = psutil.Process(server.pid).net_connections()
    return {c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN}


def test_the_version_is_the_workspaces():
    version = re.search(r'^version = "(.+)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]
    assert run_cli("--version").stdout == f"tgi-trtllm {version}\n"


@pytest.mark.parametrize("arguments", [[], ["--help"], ["serve", "-h"], ["bench", "--help"]])
def test_help_imports_nothing_slow(arguments):
    result = run_cli(*arguments, command=[sys.executable, "-X", "importtime", "-m", "tgi_trtllm"])
    assert result.returncode == 0
    assert result.stdout.startswith("Usage: tgi-trtllm")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub", "numpy", "httpx"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve"], "Name a model"),
        (["srve"], "No such command 'srve'"),
        (["--model-idd", "x"], "No such option.*--model-idd"),
        (["--model-id", "./absent"], "no folder ./absent"),
        (["--model-id", "a/b", "c/d"], "Two models"),
        (["--model-id", "a/b", "--lora-adapters", "c=d", "e=f"], "--lora-adapters with commas"),
        (["FOLDER", "--port", "70000"], "--port"),
        (["FOLDER", "--backend", "embedded"], "no weights"),
        (["FOLDER", "--backend", "executor"], "TensorRT-LLM 1.2.1"),
        (["FOLDER", "--backend", "llmapi"], "TensorRT-LLM"),
        (["FOLDER", "--backend", "synthetic", "--chat-template", "{% if %}"], "template"),
        (["FOLDER", "--rope-factor", "2"], "--rope-factor .* not supported"),
        (["bench", "--concurrency", "1,x"], "--concurrency"),
        (["bench", "--json", "/absent/results.json"], "Cannot write"),
    ],
)
def test_a_mistake_gets_one_plain_message(folder, arguments, message):
    arguments = [folder if argument == "FOLDER" else argument for argument in arguments]
    result = run_cli(*arguments, env={"PORT": 0})
    assert result.returncode != 0
    assert result.stderr.count("Error:") == 1
    assert re.search(f"Error: .*{message}", result.stderr)


@pytest.mark.parametrize(
    ("flags", "variables"),
    [(["--api-key", ""], {}), ([], {"API_KEY": ""}), ([], {"VLLM_API_KEY": " \n"})],
)
def test_an_empty_key_starts_no_server(folder, flags, variables):
    flags = ["--backend", "synthetic", "--port", 0, *flags]
    result = run_cli(folder, *flags, env=variables, timeout=30)
    assert result.returncode == 1
    assert re.search("Error: .*empty", result.stderr)
    assert "listening" not in result.stderr.lower()


def test_a_sampling_default_that_is_out_of_range_is_named(tmp_path):
    write_model(tmp_path, generation_config_json='{"top_p": 95, "temperature": NaN, "min_p": 0.1}')
    with Server("--model-id", tmp_path, "--backend", "synthetic") as server:
        ignored = re.findall(
            r"generation_config.json has (\w+ = \w+), which is ignored", server.log
        )
    assert ignored == ["top_p = 95", "temperature = NaN"]


def test_a_port_in_use(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_cli(folder, "--backend", "synthetic", "--port", port)
    assert result.returncode == 1
    assert re.search(f"Error: .*{port}", result.stderr)


def test_a_backend_that_cannot_start_gets_one_message_in_the_logs_format(folder):
    script = (
        "from tgi_trtllm._backends.synthetic import backend; from tgi_trtllm._cli import main;"
        "backend.run = lambda *arguments: open('/absent/weights'); main()"
    )
    flags = ["--backend", "synthetic", "--port", 0, "--json-output"]
    result = run_cli(folder, *flags, command=[sys.executable, "-c", script])
    assert result.returncode == 1
    errors = [
        line for line in map(json.loads, result.stderr.splitlines()) if line["level"] == "ERROR"
    ]
    assert len(errors) == 1
    assert re.search("synthetic backend did not start.*/absent/weights", json.dumps(errors))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_slow_start_quietly(folder, start_server, number):
    script = (
        "from tgi_trtllm._backends.synthetic import backend; from tgi_trtllm._cli import main;"
        "import time; backend.run = lambda *arguments: time.sleep(600); main()"
    )
    flags = ["--model-id", folder, "--backend", "synthetic"]
    server = start_server(*flags, command=[sys.executable, "-c", script], ready=False)
    server.wait_listening()
    server.wait_for_log("Loading the synthetic backend")
    assert server.http.get("/health").status_code == 503
    server.signal(number)
    assert server.wait() == 0
    assert "Traceback" not in server.log


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_stalled_download(folder, tmp_path, start_server, number):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    stalled, finished = threading.Event(), threading.Event()
    with Hub({"a/b": {"main": files}}) as hub:
        hub.on_download = lambda _name: (stalled.set(), finished.wait(120))
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": tmp_path,
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_HUB_OFFLINE": 0,
            "HF_HUB_DOWNLOAD_TIMEOUT": 600,
        }
        flags = ["--model-id", "a/b", "--backend", "synthetic"]
        try:
            server = start_server(*flags, env=variables, ready=False)
            assert stalled.wait(60)
            server.signal(number)
            assert server.wait(30) == 0
        finally:
            finished.set()
            hub.shutdown()
    assert "Stopped while starting" in server.log
    assert "Traceback" not in server.log


def test_a_tgi_command_line_works_unchanged(folder, start_server):
    flags = (
        "--max-input-length 100 --max-total-tokens 200 --max-best-of 3 --max-stop-sequences 5 "
        "--max-client-batch-size 6 --max-concurrent-requests 7 --validation-workers 1 -g 1 "
        "--sharded false --cuda-graphs 1,2,4 --waiting-served-ratio 1.2 --usage-stats off "
        "--executor-worker /usr/local/tgi/bin/executorWorker --ngrok-authtoken private"
    )
    environment = {"MODEL_ID": folder, "BACKEND": "synthetic", "HOSTNAME": "3f2a1c9b7d10"}
    server = start_server(*flags.split(), folder, env=environment | {"AUTH_TOKEN": "private"})
    info = server.http.get("/info").json()
    expected = {
        "model_id": str(folder),
        "max_input_tokens": 100,
        "max_total_tokens": 200,
        "max_best_of": 3,
        "max_stop_sequences": 5,
        "max_client_batch_size": 6,
        "max_concurrent_requests": 7,
        "validation_workers": 1,
    }
    assert {key: info[key] for key in expected} == expected
    assert server.http.post("/generate", json={"inputs": "a"}).status_code == 401
    assert listening_addresses(server) == {"127.0.0.1"}
    ignored = ["--executor-worker", "--ngrok-authtoken", "--usage-stats", "--waiting-served-ratio"]
    assert re.findall(r"Ignoring (\S+):", server.log) == ignored
    assert "Using the synthetic backend" in server.log
    assert "private" not in server.log


def test_variables_alone_start_a_server(folder):
    without_arguments = ["sh", "-c", 'exec "$0" "$1" "$2"', *COMMAND]
    environment = {"MODEL_ID": folder, "PORT": 0, "BACKEND": "synthetic", "SERVED_MODEL_NAME": "m"}
    with Server(command=without_arguments, env=environment) as server:
        assert server.http.get("/v1/models").json()["data"][0]["id"] == "m"
        assert server.stop() == 0


def test_the_default_model_answers(server):
    body = {"inputs": "My name is Olivier and I", "parameters": {"max_new_tokens": 5}}
    assert server.http.post("/generate", json=body).json()["generated_text"] == " am a 25"
    assert re.fullmatch("[0-9a-f]{40}", server.http.get("/info").json()["model_sha"])
