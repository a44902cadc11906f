"""The operator's two commands, on the stand-ins for the builder and the Executor."""

from tests.executor import stand_in as executor
from tests.llmapi.environment import stand_in_environment
from tests.support.models import DEFAULT_MODEL
from tests.support.server import run_cli

PROMPT = "The ferry leaves at"


def test_a_built_engine_answers_as_its_model_does(tmp_path, start_server, reference):
    machine = executor.stand_in_environment() | stand_in_environment(tmp_path)
    engine = tmp_path / "m"
    flags = ("--quantize", "fp8", "--max-total-tokens", 256, "--max-batch-size", 4)
    built = run_cli("build-engine", "--model-id", DEFAULT_MODEL, "-o", engine, *flags, env=machine)
    assert built.returncode == 0, built.stderr

    server = start_server("--model-id", engine, env=machine)
    info = server.http.get("/info").json()
    assert (info["backend"], info["max_total_tokens"]) == ("executor", 256)
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 6}}
    answer = server.http.post("/generate", json=body).json()
    assert answer["generated_text"] == reference.greedy(PROMPT, 6).text

    # Its logits are float16, which such a temperature would overflow.
    body["parameters"] |= {"do_sample": True, "temperature": 1e-4, "seed": 1}
    assert server.http.post("/generate", json=body).json() == answer
