"""From flags and the options file to the arguments of `LLM`, and each way a start can fail."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.embedded.checkpoints import edit_config
from tests.llmapi.environment import calls, stand_in_environment
from tests.support.server import environment
from tests.trt_engines.test_weight_formats import compressed
from tgi_trtllm._backends.llmapi.arguments import read_options_file
from tgi_trtllm._backends.llmapi.backend import vocabulary_size
from tgi_trtllm._contract import Limits
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.model import Model


def test_defaults_chunk_prompts_and_capture_graphs(start):
    backend = start()
    given = backend.calls("LLM")[0]["arguments"]
    assert given["enable_chunked_prefill"]
    assert given["cuda_graph_config"].items() >= {"enable_padding": True}.items()
    assert given["cuda_graph_config"]["batch_sizes"][-10:] == [120, *range(128, 257, 16)]
    assert backend.limits == Limits(1023, 1024, 256, 100)


def test_the_library_is_warm_reports_nothing_and_spares_the_main_script(start, monkeypatch):
    monkeypatch.delenv("TRTLLM_NO_USAGE_STATS", raising=False)
    main = sys.modules["__main__"]
    backend = start("1.3.0")
    [made], [first] = backend.calls("LLM"), backend.calls("generate_async")
    assert (made["reports_usage"], made["main_script"]) == (False, None)
    assert sys.modules["__main__"] is main
    assert first["temperature"] and first["top_k"] != 1


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_checkpoints_code_runs_only_if_trusted(start, tiny, tmp_path, name, trusted):
    folder = shutil.copytree(tiny[0], tmp_path / "model")
    config = json.loads((folder / name).read_text()) | {"auto_map": {"Auto": "own.Class"}}
    (folder / name).write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    start(folder=folder, trust_remote_code=trusted)
    assert (tmp_path / "ran").exists() == trusted


def test_defaults_follow_the_model(start, tiny, tmp_path):
    def given(release="1.2.1", flags=None, **config):
        folder = shutil.copytree(tiny[0], tmp_path / "model", dirs_exist_ok=True)
        edit_config(folder, **config)
        return start(release, folder=folder, **flags or {}).calls("LLM")[0]["arguments"]

    hybrid = given(architectures=["Qwen3NextForCausalLM"], linear_num_key_heads=16)
    assert not hybrid["kv_cache_config"]["enable_block_reuse"]
    windowed = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    assert given(**windowed, sliding_window=64)["max_seq_len"] == 64
    long = {"max_position_embeddings": 65536}
    assert given(**long)["max_seq_len"] == 32768
    assert given("1.3.0", **long)["max_seq_len"] == 65536
    with pytest.raises(UserError, match=r"Try --backend embedded, since .* no GPT2LMHeadModel"):
        given(architectures=["GPT2LMHeadModel"])


def test_a_vocabulary_size_may_be_left_to_transformers(tmp_path):
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}
    assert vocabulary_size(Model("m", "checkpoint", tmp_path, config, tmp_path, {})) == 262208


@pytest.mark.parametrize(
    ("release", "file", "reuse"),
    [
        ("1.2.0", None, False),
        ("1.2.1", None, True),
        ("1.3.0rc3", None, False),
        ("1.3.0rc3", "enable_chunked_prefill: false", True),
        ("1.3.0rc12", None, True),
    ],
)
def test_prefixes_are_reused_only_where_a_cancel_cannot_spoil_them(start, release, file, reuse):
    given = start(release, file=file).calls("LLM")[0]["arguments"]
    assert given["kv_cache_config"]["enable_block_reuse"] is reuse


def test_flags_and_the_file_are_merged(start):
    backend = start(
        gpus=["9.0"] * 2,
        file="attn_backend: FLASHINFER\nmax_batch_size: 5\nkv_cache_config: {host_cache_size: 7}",
        num_shard=2,
        max_input_tokens=100,
        max_total_tokens=200,
        max_batch_prefill_tokens=300,
        cuda_memory_fraction=0.5,
        kv_cache_dtype="fp8",
        prefix_caching=False,
        cuda_graphs=False,
        dtype="float16",
    )
    given = backend.calls("LLM")[0]["arguments"]
    expected = {"attn_backend": "FLASHINFER", "tensor_parallel_size": 2, "max_num_tokens": 300}
    assert given.items() >= (expected | {"cuda_graph_config": None}).items()
    cache = {"host_cache_size": 7, "free_gpu_memory_fraction": 0.5, "enable_block_reuse": False}
    assert given["kv_cache_config"].items() >= (cache | {"dtype": "fp8"}).items()
    assert backend.limits == Limits(100, 200, 5, 100)
    # The runtime ignores its `dtype` argument, and goes by the checkpoint's configuration.
    assert backend.calls("worker")[0]["config"]["dtype"] == "float16"


@pytest.mark.parametrize(
    "file",
    [
        '{\n\t"kv_cache_config": {\n\t\t"free_gpu_memory_fraction": 5e-1\n\t}\n}',
        "kv_cache_config:\n  free_gpu_memory_fraction: 5e-1",
    ],
)
def test_the_file_may_have_tabs_and_exponents(tmp_path, file):
    (path := tmp_path / "options").write_text(file)
    assert read_options_file(path) == {"kv_cache_config": {"free_gpu_memory_fraction": 0.5}}


def test_limits_follow_what_the_library_can_really_take(start):
    assert start(max_batch_total_tokens=256).limits.max_total_tokens == 224
    host = "kv_cache_config: {host_cache_size: 4096}"
    assert start(max_batch_total_tokens=256, file=host).limits.max_total_tokens == 224
    file = json.dumps({"enable_chunked_prefill": False, "max_num_tokens": 64})
    assert start(file=file, cuda_memory_fraction=1.0).limits.max_input_tokens == 64


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"release": "1.1.0"}, r"needs TensorRT-LLM 1\.2 or later, but 1\.1\.0 is installed"),
        ({"fault": "import"}, "cannot be imported.*libnvinfer"),
        ({"fault": "load"}, "could not load tiny: MemoryError: no room on GPU 0"),
        ({"gpus": []}, "--gpus all"),
        ({"gpus": ["7.5"]}, "no kernels for.*--backend embedded"),
        ({"config": compressed("int", 8, "channel", "token")}, "take for another format"),
        ({"num_shard": 2}, "2 GPUs are needed"),
        ({"quantize": "awq"}, "Leave out --quantize"),
        ({"dtype": "float32"}, "--dtype float32"),
        ({"device": "cpu"}, "--device is for"),
        ({"kv_cache_dtype": "int8"}, "must be fp8"),
        ({"max_total_tokens": 2000}, "tiny allows 1024"),
        ({"max_input_tokens": 1024}, "a prompt can have 1023"),
        ({"max_total_tokens": 512, "max_batch_total_tokens": 256}, "KV cache holds 256"),
        ({"file": "a: ["}, "neither YAML nor JSON"),
        ({"file": "kv_cache_config: {}\nkv_cache_config: {}"}, "sets kv_cache_config twice"),
        ({"file": '{"kv_cache_config": {"dtype": "fp8", "dtype": "auto"}}'}, "sets dtype twice"),
        ({"file": "[1]"}, "must hold arguments"),
        ({"file": "tokenizer: x"}, "may not set tokenizer.*--tokenizer-name"),
        ({"file": "atn_backend: x"}, "no option atn_backend. Did you mean attn_backend"),
        ({"file": "sampler_type: auto", "release": "1.3.0"}, r"1\.3\.0 has no option sampler_type"),
        ({"file": "max_batch_size: many"}, "must be 1 or more"),
        ({"file": "kv_cache_config: 3"}, "must hold options by name"),
        ({"file": "kv_cache_config: {size: 3}"}, "(?s)could not load.*size"),
        ({"file": "max_batch_size: 4", "max_batch_size": 8}, "collides with --max-batch-size"),
        (
            {"file": "kv_cache_config: {enable_block_reuse: true}", "prefix_caching": False},
            "kv_cache_config.enable_block_reuse, which collides with --no-prefix-caching",
        ),
        ({"file": "speculative_config: {max_draft_len: 2}"}, "only tunes --speculate"),
        ({"file": "sampler_type: TRTLLMSampler", "speculate": 2}, "collides with --speculate"),
    ],
)
def test_each_mistake_is_named(start, options, words):
    with pytest.raises(UserError, match=words):
        start(**options)


@pytest.mark.parametrize(
    ("config", "words"),
    [({"speculators_model_type": "eagle3"}, "speculators format"), ({}, "no draft_vocab_size")],
)
def test_a_draft_that_the_library_cannot_load_is_refused(start, tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=words):
        start(speculate=3, draft_model=tmp_path)


def test_importing_our_package_never_imports_theirs(tmp_path):
    library = stand_in_environment(tmp_path)
    modules = (
        "_cli",
        "_backends.llmapi.backend",
        "_trt_engines.build_worker",
        "_trt_engines.build_cache",
    )
    code = "; ".join(f"import tgi_trtllm.{name}" for name in modules)
    subprocess.run([sys.executable, "-c", code], env=environment(library), check=True)
    assert not calls(library, "import")
