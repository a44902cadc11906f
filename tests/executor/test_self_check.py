"""`self-check` passes the executor backend on a small model, and fails one that has no model."""

import pytest

from tests.embedded.checkpoints import save_random
from tests.llmapi.environment import stand_in_environment
from tests.support.models import copy_tokenizer
from tests.support.server import run_cli
from tests.trt_engines.folders import WITH_LORA, write_engine
from tgi_trtllm._cli.app import app
from tgi_trtllm._model.resolve import resolve_checkpoint
from tgi_trtllm._options import ModelOptions
from tgi_trtllm._self_check import checks
from tgi_trtllm._self_check.reference import Reference
from tgi_trtllm._self_check.server import Refused, Server, Wrong, serving

STAGES = ("adapters", "a host cache", "speculation")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    save_random(folder, "llama", vocab_size=49152, num_hidden_layers=2)
    return copy_tokenizer(folder)


def test_the_executor_passes(checkpoint, tmp_path, start_server, machine, monkeypatch):
    # Only the adapters' weights are rounded to 16 bits here.
    monkeypatch.setattr(checks, "TOLERANCE", 0.01)
    options = ModelOptions(str(checkpoint))
    reference = Reference(resolve_checkpoint(options, weights=True, trust_remote_code=False))
    factors = {name: reference.random_adapter(tmp_path / name, ord(name)) for name in "abc"}
    sizes = {"max_batch_size": 4, "max_seq_len": checks.TOTAL_TOKENS}
    engine = copy_tokenizer(write_engine(tmp_path / "engine", checkpoint, **sizes, **WITH_LORA))
    flags = ["--lora-adapters", ",".join(f"{name}={tmp_path / name}" for name in factors)]
    flags += ["--max-loras", 1, "--max-batch-total-tokens", checks.SMALL_CACHE_TOKENS]
    server = start_server("--model-id", engine, *flags, "--host-cache-gib", 1, env=machine)

    run = checks.Checks(Server(server.port, ""), reference)
    run.adapters(factors)
    run.host_cache()
    with pytest.raises(Wrong, match="no token was drafted"):
        run.speculation()
    of_requests = run.of_requests()
    with pytest.raises(Refused, match="prompt_logprobs"):
        of_requests.pop("prompt logprobs")()
    del of_requests["priority"]  # It races many requests. The conformance suite has the same.
    for check in of_requests.values():
        check()


def test_a_backend_that_repeats_the_prompt_is_wrong(checkpoint, capsys):
    arguments = ["self-check", "--model-id", str(checkpoint), "--backend", "synthetic"]
    assert app(arguments, standalone_mode=False) == 1
    lines = [line.partition(":")[0].split(None, 1) for line in capsys.readouterr().out.splitlines()]
    verdicts = {name: verdict for verdict, name in lines[3:]}
    passed = {name for name, verdict in verdicts.items() if verdict != "WRONG"} - {"priority"}
    assert passed == {"start", *(f"start with {each}" for each in STAGES)}
    assert len(verdicts) == 24


@pytest.mark.slow
def test_speculation_passes(checkpoint, tmp_path, start_server, monkeypatch):
    monkeypatch.setattr(checks, "TOLERANCE", 0.01)
    options = ModelOptions(str(checkpoint))
    reference = Reference(resolve_checkpoint(options, weights=True, trust_remote_code=False))
    library = stand_in_environment(tmp_path)
    flags = ["--model-id", checkpoint, "--backend", "llmapi", "--speculate", 3]
    checks.Checks(Server(start_server(*flags, env=library).port, ""), reference).speculation()


@pytest.mark.slow
def test_the_executor_gets_an_engine_that_scores_prompts(checkpoint, tmp_path, machine):
    machine |= stand_in_environment(tmp_path) | {"TGI_TRTLLM_CACHE": tmp_path / "cache"}
    result = run_cli("self-check", "--model-id", checkpoint, "--backend", "executor", env=machine)
    assert "ok      prompt logprobs on that engine" in result.stdout, result.stdout
    assert "refused start with speculation" in result.stdout, result.stdout


def test_a_flag_that_is_refused_by_name_is_no_fault(checkpoint, tmp_path):
    flags = ["--model-id", str(checkpoint), "--no-prefix-caching", "--host-cache-gib", "1"]
    for optional, verdict in (("--host-cache-gib", Refused), ("--lora-adapters", Wrong)):
        with pytest.raises(verdict, match="keeps none"), serving(flags, tmp_path / "log", optional):
            pass
