"""`build-engine` and the build-once cache, against the stand-in builder."""

import codecs
import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.llmapi.environment import calls, declare_package, set_fault, stand_in_environment
from tests.support.models import DEFAULT_MODEL
from tests.support.server import COMMAND, environment, run_cli
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.resolve import resolve_checkpoint
from tgi_trtllm._options import BackendOptions, ModelOptions
from tgi_trtllm._trt_engines.build_cache import cached_engine
from tgi_trtllm._trt_engines.engine import TrtEngine
from tgi_trtllm._trt_engines.manifest import MANIFEST_FILE
from tgi_trtllm._trt_engines.release import PINNED_VERSION

pytestmark = pytest.mark.usefixtures("library")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "engines" / "m"


@pytest.fixture
def build(command, output):
    return lambda model, *flags: command("build-engine", "--model-id", model, "-o", output, *flags)[
        1
    ]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_build_writes_all_that_serving_needs(build, checkpoint, output, library):
    (checkpoint / "chat_template.jinja").write_text("{{ messages }}")
    (checkpoint / "generation_config.json").write_text('{"temperature": 0.6}')
    assert f"--model-id {output}" in build(checkpoint)

    assert [path.name for path in output.parent.iterdir()] == ["m"]
    assert {path.name for path in output.iterdir()} == {
        *("config.json", "rank0.engine", "generation_config.json", MANIFEST_FILE),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    generation = json.loads((output / "generation_config.json").read_text())
    assert generation == {"temperature": 0.6, "eos_token_id": [100, 7]}
    manifest = json.loads((output / MANIFEST_FILE).read_text())
    assert manifest["format_version"] == 1
    assert manifest["libraries"]["tensorrt_llm"] == PINNED_VERSION
    assert manifest["gpu"] == {"name": "NVIDIA H100 80GB HBM3", "architecture": "9.0"}
    engine = TrtEngine.read(output)
    assert (engine.max_input_tokens, engine.max_batch_size, engine.block_reuse) == (4095, 256, True)
    assert [call["pid"] != os.getpid() for call in calls(library, "import")] == [True]


def test_a_hub_model_is_recorded_with_its_commit(build, output, default_model):
    build(DEFAULT_MODEL)
    recipe = TrtEngine.read(output).manifest.options
    assert (recipe.model_id, recipe.revision) == (DEFAULT_MODEL, default_model.name)
    assert not any(path.is_symlink() for path in output.iterdir())


def test_options_reach_the_builder(build, checkpoint, library, use_gpus, tmp_path):
    use_gpus(*["9.0"] * 4)
    build(
        checkpoint,
        *("--dtype", "float16", "--quantize", "fp8", "--kv-cache-dtype", "fp8_e4m3fn"),
        *("--num-shard", 2, "--pipeline-parallel-size", 2, "--calibration-dataset", tmp_path),
        *("--max-total-tokens", 512, "--max-batch-size", 7, "--max-batch-prefill-tokens", 1024),
    )
    given = calls(library, "build")[0]["arguments"]
    assert given["dtype"] == "float16"
    assert (given["tensor_parallel_size"], given["pipeline_parallel_size"]) == (2, 2)
    assert given["quant_config"] == {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    assert given["calib_config"] == {"calib_dataset": str(tmp_path)}
    sizes = given["build_config"]
    assert (sizes["max_seq_len"], sizes["max_batch_size"], sizes["max_num_tokens"]) == (
        512,
        7,
        1024,
    )
    assert sizes["plugin_config"]["gemm_plugin"] is None


def test_an_engine_for_prompt_log_probabilities(build, checkpoint, output):
    build(checkpoint, "--enable-prefill-logprobs")
    engine = TrtEngine.read(output)
    assert (engine.gather_context_logits, engine.block_reuse) == (True, False)
    assert "--enable-prefill-logprobs" in engine.manifest.options.command(output)


def test_the_plan_foretells_what_an_fp8_cache_costs(build, checkpoint, output):
    flags = ("--quantize", "awq", "--kv-cache-dtype", "fp8", "--max-batch-prefill-tokens", 512)
    assert "no prefix reuse, and a prompt may have 512 tokens" in build(
        checkpoint, *flags, "--dry-run"
    )
    build(checkpoint, *flags)
    engine = TrtEngine.read(output)
    assert (engine.quantization, engine.max_input_tokens) == ("W4A16_AWQ", 512)


def test_a_dry_run_needs_no_gpu_and_no_weights(build, write_checkpoint, output, use_gpus, library):
    use_gpus()
    checkpoint = write_checkpoint(max_position_embeddings=131072, torch_dtype="float32")
    (checkpoint / "model.safetensors").unlink()
    plan = build(checkpoint, "--dry-run")
    for words in ("--dtype float16", "--max-total-tokens 32768", "allows 131072", "No GPU"):
        assert words in plan
    assert not output.parent.exists()
    assert not calls(library, "import")


def test_another_release_is_refused_before_any_download(tmp_path, output):
    other = stand_in_environment(tmp_path, "1.3.0rc3") | {"HF_HUB_OFFLINE": 1}
    result = run_cli("build-engine", "--model-id", "nobody/nothing", "-o", output, env=other)
    assert result.returncode == 1
    assert f"need TensorRT-LLM {PINNED_VERSION}, but 1.3.0rc3 is installed" in result.stderr


@pytest.mark.parametrize(
    ("config", "gpus", "flags", "words"),
    [
        ({}, ["9.0"], ["--num-shard", 3], "from 1, 2, 4, 8"),
        ({}, ["9.0"], ["--pipeline-parallel-size", 5], "4 layers"),
        ({}, ["9.0"], ["--pipeline-parallel-size", 0], "from 1"),
        ({}, ["9.0"], ["--num-shard", 2], "2 GPUs are needed"),
        ({}, ["9.0", "8.0"], ["--num-shard", 2], "cannot span"),
        ({}, ["8.0"], ["--quantize", "fp8"], "FP8 needs compute capability 8.9"),
        ({}, ["10.0"], ["--quantize", "awq"], "Use --quantize fp8"),
        ({}, ["7.5"], [], "no kernels for.*--backend embedded"),
        ({}, ["9.0"], ["--quantize", "gptq"], "Use fp8 or awq"),
        ({}, ["9.0"], ["--dtype", "float32"], "Use bfloat16 or float16"),
        ({}, ["9.0"], ["--max-total-tokens", 5000], "allows 4096"),
        ({}, ["9.0"], ["--max-batch-size", 9000], "Raise --max-batch-prefill-tokens"),
        ({}, ["9.0"], ["--calibration-dataset", "."], "Nothing is calibrated"),
        ({}, ["9.0"], ["--quantize", "fp8", "--calibration-dataset", "c4"], "is not a folder"),
        ({"max_position_embeddings": None}, ["9.0"], [], "Pass --max-total-tokens"),
        ({"quantization_config": {"quant_method": "gptq"}}, ["9.0"], [], "quantized with gptq"),
    ],
)
def test_a_hopeless_build_is_not_started(
    build, write_checkpoint, use_gpus, library, config, gpus, flags, words
):
    use_gpus(*gpus)
    with pytest.raises(UserError, match=words):
        build(write_checkpoint(**config), *flags)
    assert not calls(library, "import")


@pytest.mark.parametrize(
    ("fault", "architecture", "words"),
    [
        ("memory", "LlamaForCausalLM", "CUDA out of memory. Use --quantize"),
        ("killed", "LlamaForCausalLM", "signal 9. The machine probably ran out of memory"),
        (None, "NewForCausalLM", "NewForCausalLM is not supported.*--backend llmapi"),
    ],
)
def test_a_failed_build_leaves_nothing(
    build, write_checkpoint, output, library, fault, architecture, words
):
    set_fault(library, fault)
    with pytest.raises(UserError, match=words):
        build(write_checkpoint(architectures=[architecture]))
    assert not list(output.parent.iterdir())


def test_a_killed_command_stops_its_build_and_the_next_clears_up(
    build, checkpoint, output, library
):
    set_fault(library, "wait")
    arguments = ["build-engine", "--model-id", checkpoint, "--output", output]
    with subprocess.Popen([*COMMAND, *arguments], env=environment()) as process:
        until(lambda: calls(library, "build"))
        worker = psutil.Process(calls(library, "build")[0]["pid"])
        process.kill()
    until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert not output.exists()
    set_fault(library, None)
    build(checkpoint)
    assert [path.name for path in output.parent.iterdir()] == ["m"]


def test_an_output_is_never_overwritten(build, checkpoint, output, library):
    output.mkdir(parents=True)
    (output / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="is no empty folder"):
        build(checkpoint)
    (output / "notes.txt").unlink()
    build(checkpoint)
    assert "holds this engine already" in build(checkpoint)
    with pytest.raises(UserError, match="holds another engine"):
        build(checkpoint, "--max-batch-size", 2)
    assert len(calls(library, "build")) == 1


def test_a_fresh_volume_is_filled_in_place(build, checkpoint, output):
    (output / "lost+found").mkdir(parents=True)
    before = output.stat().st_ino
    build(checkpoint)
    assert output.stat().st_ino == before
    assert not (output / ".building").exists()
    assert TrtEngine.read(output).manifest


@pytest.mark.parametrize("beside", [{}, {"rope_theta": 500000.0}], ids=["alone", "with_a_base"])
def test_the_builder_gets_a_config_that_transformers_4_reads_right(
    build, write_checkpoint, library, tmp_path, monkeypatch, beside
):
    rope = {"rope_type": "llama3", "factor": 8.0}
    checkpoint = write_checkpoint(rope_parameters={"rope_theta": 500000.0, **rope}, **beside)
    config = checkpoint / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    declare_package(tmp_path, "transformers", "4.57.1")
    monkeypatch.syspath_prepend(tmp_path)
    build(checkpoint)
    seen = calls(library, "build")[0]["config"]
    assert (seen["rope_theta"], seen["rope_scaling"]) == (500000.0, rope)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "gpt_neox", "rope_parameters": {"rope_theta": 50.0}},
        {"rope_parameters": {"full_attention": {"rope_theta": 50.0}}},
        {"text_config": {"rope_parameters": {"full_attention": {"rope_theta": 50.0}}}},
    ],
    ids=["gpt_neox", "by_layer", "nested"],
)
def test_a_config_that_transformers_4_would_misread_is_refused(
    build, write_checkpoint, library, tmp_path, monkeypatch, changes
):
    declare_package(tmp_path, "transformers", "4.57.1")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="only transformers 5 reads"):
        build(write_checkpoint(**changes))
    assert not calls(library, "build")


@pytest.mark.parametrize("trusted", [False, True])
def test_calibration_runs_a_checkpoints_code_only_if_trusted(build, write_checkpoint, trusted):
    checkpoint = write_checkpoint(auto_map={"AutoConfig": "own.Config"})
    (checkpoint / "own.py").write_text(f"open({str(checkpoint / 'ran')!r}, 'w').close()")
    build(checkpoint, "--quantize", "fp8", *["--trust-remote-code"] * trusted)
    assert (checkpoint / "ran").exists() == trusted


def cached(checkpoint, **options):
    model = resolve_checkpoint(ModelOptions(str(checkpoint)), weights=True, trust_remote_code=False)
    return cached_engine(model, BackendOptions(**options))


def test_concurrent_servers_build_once(checkpoint, library, caplog):
    set_fault(library, "wait")
    with caplog.at_level("INFO"), ThreadPoolExecutor(3) as pool:
        starts = [pool.submit(cached, checkpoint) for _ in range(3)]
        until(lambda: caplog.text.count("Waiting for another process") >= 2)
        set_fault(library, None)
    models = [start.result() for start in starts]
    assert {(model.kind, model.folder) for model in models} == {("engine", models[0].folder)}
    assert cached(checkpoint).folder == models[0].folder
    assert len(calls(library, "build")) == 1


def test_the_cache_never_serves_a_stale_engine(checkpoint, use_gpus):
    folders = [cached(checkpoint).folder, cached(checkpoint, quantize="fp8").folder]
    (checkpoint / "model.safetensors").write_text("trained further")
    folders.append(cached(checkpoint).folder)
    use_gpus("8.0")
    folders.append(cached(checkpoint).folder)
    assert len(set(folders)) == 4
