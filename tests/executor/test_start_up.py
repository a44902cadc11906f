"""Each way that starting can fail names its cause and its cure."""

import subprocess

import pytest

from tests.executor.stand_in import PREFIX, echo_engine, set_fault
from tests.support.server import run_cli
from tgi_trtllm._trt_engines.release import PINNED_VERSION


@pytest.fixture
def engine(tmp_path):
    return echo_engine(tmp_path / "engine")


def refusal(engine, machine, *flags, **variables):
    result = run_cli("serve", "--port", 0, *flags, engine, env={**machine, **variables})
    assert result.returncode == 1, result.stderr
    return " ".join(result.stderr.split())


def test_the_adapter_is_missing_or_is_something_else(engine, machine):
    assert "which is not a file" in refusal(engine, machine, TGI_TRTLLM_ADAPTER="/none.so")
    message = refusal(engine, machine, TGI_TRTLLM_ADAPTER=PREFIX / "lib/libtensorrt_llm.so")
    assert "tgi_abi_version" in message and "cmake --install" in message


def test_the_adapter_is_from_another_version_of_the_server(engine, machine, tmp_path):
    source = 'extern "C" unsigned tgi_abi_version() { return 999; }'
    compiler = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "old.so"]
    subprocess.run(compiler, input=source, text=True, check=True)
    message = refusal(engine, machine, TGI_TRTLLM_ADAPTER=tmp_path / "old.so")
    assert "has version 999 of the adapter's interface" in message


def test_the_library_is_another_release(engine, machine):
    message = refusal(engine, machine, STAND_IN_VERSION="1.1.0")
    assert f"is 1.1.0, but the executor backend needs {PINNED_VERSION}" in message


def test_the_engine_does_not_load_or_does_not_run(engine, machine):
    set_fault(engine, "fail")
    assert "injected fault" in refusal(engine, machine)
    (engine / "rank0.engine").write_text("not an engine")
    assert "again on this machine, with `tgi-trtllm build-engine`" in refusal(engine, machine)


def test_the_cache_cannot_hold_the_sequence_that_was_asked_for(engine, machine):
    message = refusal(engine, machine, "--max-batch-total-tokens", 512, "--max-input-tokens", 500)
    assert "holds 512 tokens, too few for a sequence of 501" in message


def test_a_step_is_shorter_than_a_block(engine, machine):
    assert "blocks of 32" in refusal(engine, machine, "--max-batch-prefill-tokens", 8)


def test_speculation_points_to_the_backend_that_has_it(engine, machine):
    assert "--backend llmapi" in refusal(engine, machine, "--speculate", 2)


def test_the_command_is_started_under_mpirun(engine, machine):
    assert "without mpirun" in refusal(engine, machine, OMPI_COMM_WORLD_SIZE=2)
