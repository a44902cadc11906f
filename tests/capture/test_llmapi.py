"""Against the stand-in for TensorRT-LLM."""

import sys

import pytest

from tests.capture.target import id_rows, write_rows
from tests.llmapi.environment import set_fault, stand_in_environment
from tests.support.server import run_cli
from tests.trt_engines.machine import enter_machine
from tgi_trtllm import UserError

LLMAPI = {"backend": "llmapi", "device": None, "max_batch_prefill_tokens": None}


@pytest.fixture
def library(tmp_path_factory, monkeypatch):
    environment = stand_in_environment(tmp_path_factory.mktemp("library"))
    enter_machine(monkeypatch, environment)
    for path in environment["PYTHONPATH"].split(":")[:2]:
        monkeypatch.syspath_prepend(path)
    yield environment
    for name in [name for name in sys.modules if name.partition(".")[0] == "tensorrt_llm"]:
        del sys.modules[name]


@pytest.mark.parametrize("format", ["speculators", "specforge"])
def test_the_librarys_files_become_samples(target, library, tmp_path, format):
    result = target.capture(id_rows(3), tmp_path, format=format, **LLMAPI)
    target.assert_samples(result, id_rows(3), format, tmp_path)


def test_limits_and_failures(target, library, tmp_path):
    result = target.capture(id_rows(3), tmp_path / "a", max_input_tokens=50, **LLMAPI)
    assert [sample.tokens for sample in result.samples] == [41, 50]
    assert result.skipped[0].reason == "it has 59 tokens, and the limit is 50"
    with pytest.raises(UserError, match="Leave 0 out"):
        target.capture(id_rows(1), tmp_path / "b", layers=[0, 1], **LLMAPI)
    set_fault(library, "fail")
    with pytest.raises(UserError, match=r"failed on row 0.*illegal memory access"):
        target.capture(id_rows(1), tmp_path / "c", **LLMAPI)


def test_a_hung_library_ends_the_command(target, library, tmp_path):
    set_fault(library, "hang")
    files = ["--input", write_rows(tmp_path / "rows.jsonl", id_rows(1)), "--output", tmp_path / "a"]
    flags = ["--model-id", target.folder, "--backend", "llmapi", "--watchdog-timeout", 1]
    result = run_cli("capture", *files, *flags, env=library)
    assert result.returncode == 1
    assert "no step in 1 s (--watchdog-timeout)" in result.stderr
