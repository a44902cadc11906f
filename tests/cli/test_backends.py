"""What each backend takes, and that nothing else knows a backend by its name."""

import ast
import logging
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest

import tgi_trtllm
from tests.support.server import run_cli
from tgi_trtllm._backends.select import check_flags, get_backend
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import BACKEND_FLAGS, BackendName, RuntimeOptions, flag_name

NAMES = get_args(BackendName)
PACKAGE = Path(tgi_trtllm.__file__).parent
RELEASED = ("executor", "llmapi", "embedded", "synthetic")
# The flags of 0.1.0: a value that is not the default, and whether each of those backends honours
# (H), ignores (i) or refuses (-) it. No flag that a backend accepted then may be refused.
TABLE = {
    "max_input_tokens": (8, "HHHH"),
    "max_total_tokens": (8, "HHHH"),
    "max_batch_size": (8, "HHHH"),
    "max_batch_prefill_tokens": (8, "HHHi"),
    "max_batch_total_tokens": (8, "HHHi"),
    "cuda_memory_fraction": (0.5, "HHHi"),
    "prefix_caching": (False, "HHHi"),
    "cuda_graphs": (False, "HHHi"),
    "num_shard": (1, "HHHi"),
    "device": ("cuda", "--Hi"),
    "dtype": ("float16", "HHHi"),
    "quantize": ("fp8", "H-Hi"),
    "kv_cache_dtype": ("fp8", "HHHi"),
    "random_weights": (True, "-HHi"),
    "trust_remote_code": (True, "HHHH"),
    "speculate": (3, "-HHi"),
    "draft_model_id": ("a/draft", "-HHi"),
    "llmapi_options": ("llm.yaml", "-H-i"),
    "synthetic_step_seconds": (0.01, "iiiH"),
}


def asking_for(flag):
    needed = {"speculate": 3} if flag == "draft_model_id" else {}
    return RuntimeOptions.of("a/b", **needed, **{flag: TABLE[flag][0]})


@pytest.mark.parametrize("flag", TABLE)
@pytest.mark.parametrize("name", RELEASED)
def test_a_backend_honours_ignores_or_refuses_each_flag(name, flag, caplog):
    verdicts = dict(zip(RELEASED, TABLE[flag][1], strict=True))
    caplog.set_level(logging.INFO, "tgi_trtllm")
    if verdicts[name] != "-":
        check_flags(get_backend(name), asking_for(flag))
        assert (f"{flag_name(flag)} has no effect" in caplog.text) == (verdicts[name] == "i")
        return
    with pytest.raises(UserError) as raised:
        check_flags(get_backend(name), asking_for(flag))
    [line] = [line for line in str(raised.value).splitlines() if line.startswith(flag_name(flag))]
    assert f"the {name} backend" in line
    for other, verdict in verdicts.items():
        assert (f"--backend {other}" in line) == (verdict == "H")


@pytest.mark.parametrize("flag", TABLE)
def test_a_flag_that_is_not_listed_is_refused(flag):
    forgetful = replace(get_backend("embedded"), supported_flags=(), ignored_flags=())
    with pytest.raises(UserError, match=flag_name(flag)):
        check_flags(forgetful, asking_for(flag))


@pytest.mark.parametrize("name", NAMES)
def test_spelling_out_a_default_asks_for_nothing(name, caplog):
    caplog.set_level(logging.INFO, "tgi_trtllm")
    defaults = {"speculate": 0, "quantize": "", "random_weights": False, "dtype": "auto"}
    check_flags(get_backend(name), RuntimeOptions.of("a/b", **defaults))
    assert caplog.text == ""


@pytest.mark.parametrize("name", NAMES)
def test_a_record_names_real_flags(name):
    backend = get_backend(name)
    listed = [*backend.supported_flags, *backend.ignored_flags, *backend.hints]
    assert backend.name == name
    assert len(set(listed)) == len(listed)
    assert set(listed) <= set(BACKEND_FLAGS)


def test_a_flag_is_refused_before_the_models_files_are_read(tmp_path):
    result = run_cli(tmp_path, "--backend", "embedded", "--llmapi-options", "a.yaml", "--port", 0)
    assert "Error: --llmapi-options is for --backend llmapi" in result.stderr


def names_in(path):
    """Any mention counts, so that neither a tuple nor a table of names can hide a comparison."""
    # These two list the names, and say which one `auto` means. Neither compares any.
    exempt = ("BackendName = ", "def _auto(")
    return {
        node.value
        for statement in ast.parse(path.read_text()).body
        if not ast.unparse(statement).startswith(exempt)
        for node in ast.walk(statement)
        if isinstance(node, ast.Constant) and node.value in NAMES
    }


def test_no_code_outside_a_backend_tests_its_name():
    found = {path.relative_to(PACKAGE): names_in(path) for path in PACKAGE.rglob("*.py")}
    for name in NAMES:
        assert name in found[Path("_backends", name, "__init__.py")]
    outside = [
        f"{path} names {name}"
        for path, names in found.items()
        for name in names
        if not path.is_relative_to(Path("_backends", name))
    ]
    assert outside == []
