"""An engine that cannot run is refused before any library is loaded, with its cure."""

import json
import re
import shlex
from inspect import signature
from pathlib import Path

import pynvml
import pytest

from tests.llmapi.environment import REPOSITORY, calls, declare_package
from tests.support.models import DEFAULT_MODEL
from tests.support.server import run_cli
from tests.trt_engines.folders import write_engine
from tests.trt_engines.stand_in import pynvml as nvml_stand_in
from tgi_trtllm._backends import executor
from tgi_trtllm._backends.select import check_flags
from tgi_trtllm._contract import Limits
from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import visible_gpus
from tgi_trtllm._options import BackendOptions, ModelOptions, RuntimeOptions
from tgi_trtllm._trt_engines.checks import check_engine
from tgi_trtllm._trt_engines.locate import resolve_engine
from tgi_trtllm._trt_engines.manifest import MANIFEST_FILE
from tgi_trtllm._trt_engines.release import PINNED_VERSION

pytestmark = pytest.mark.usefixtures("use_gpus")
OLD_RELEASE = "0.11.1.dev20240720"


def check(folder, tokenizer=None, **options):
    names = ModelOptions(str(folder), tokenizer_name=tokenizer and str(tokenizer))
    model = resolve_engine(names, trust_remote_code=False)
    check_flags(executor.BACKEND, RuntimeOptions(names, "auto", BackendOptions(**options)))
    return check_engine(model, BackendOptions(**options))[1]


def refusal(*arguments, **options):
    with pytest.raises(UserError) as raised:
        check(*arguments, **options)
    return str(raised.value)


def cure(message):
    return shlex.split(re.search(r"tgi-trtllm (build-engine .*)", message)[1])


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_every_part_pins_the_same_release():
    assert (REPOSITORY / "cmake/trtllm-version.txt").read_text().strip() == PINNED_VERSION
    image = re.search(r"tensorrt-llm/release:(\S+)", (REPOSITORY / "Dockerfile").read_text())
    assert image[1] == PINNED_VERSION


def test_the_image_keeps_flashinfers_kernels_in_the_volume_of_the_models():
    last_stage = (REPOSITORY / "Dockerfile").read_text().rpartition("\nFROM ")[2]
    settings = " ".join(re.findall(r"^ENV (.+)", last_stage, re.MULTILINE))
    variables = dict(re.findall(r"(\w+)=(\S+)", settings))
    assert variables["FLASHINFER_WORKSPACE_BASE"] == variables["HF_HOME"] == "/data"


@pytest.mark.parametrize(
    ("build", "longest_prompt", "total"),
    [
        ({}, 4095, 4096),
        ({"max_num_tokens": 512}, 4095, 4096),
        ({"max_num_tokens": 512, "plugin_config": {"use_paged_context_fmha": False}}, 512, 4096),
        ({"plugin_config": {"use_paged_context_fmha": False, "context_fmha": False}}, 1024, 4096),
        ({"max_draft_len": 63, "speculative_decoding_mode": 32}, 4032, 4033),
    ],
)
def test_limits_default_to_the_engines_real_ones(
    tmp_path, checkpoint, build, longest_prompt, total
):
    engine = write_engine(tmp_path / "e", checkpoint, max_batch_size=8, **build)
    assert check(engine, checkpoint) == Limits(longest_prompt, total, 8, 104)


def test_lower_limits_are_kept(tmp_path, checkpoint):
    engine = write_engine(tmp_path / "e", checkpoint)
    assert check(engine, checkpoint, max_total_tokens=64, max_batch_size=2) == Limits(
        63, 64, 2, 104
    )
    plugins = {"use_paged_context_fmha": False}
    unchunked = write_engine(tmp_path / "u", checkpoint, plugin_config=plugins)
    assert check(unchunked, checkpoint, max_batch_prefill_tokens=128).max_input_tokens == 128
    message = refusal(unchunked, checkpoint, max_batch_prefill_tokens=128, max_input_tokens=200)
    assert "the other limits allow 128" in message


def test_another_release_is_refused_with_both_versions_and_the_command(
    tmp_path, default_model, library
):
    engine = write_engine(tmp_path / "old", default_model, version=OLD_RELEASE, max_batch_size=16)

    def as_then(config):
        del config["build_config"]["max_seq_len"]
        config["build_config"]["max_output_len"] = 512

    edit(engine / "config.json", as_then)
    result = run_cli("--model-id", engine, "--tokenizer-name", DEFAULT_MODEL, "--port", 0)
    assert result.returncode == 1
    assert f"TensorRT-LLM {OLD_RELEASE}, and this server runs {PINNED_VERSION}" in result.stderr
    assert cure(result.stderr) == [
        *("build-engine", "--model-id", DEFAULT_MODEL, "--dtype", "bfloat16"),
        *("--max-batch-size", "16", "--max-total-tokens", "1536", "--output", f"{engine}-2"),
    ]
    assert not calls(library, "import")


def test_an_engine_from_before_versions_is_refused_as_such(tmp_path, checkpoint):
    engine = tmp_path / "ancient"
    engine.mkdir()
    sizes = {"max_batch_size": 8, "max_input_len": 64, "max_output_len": 64, "vocab_size": 104}
    config = {"builder_config": {"name": "llama", "precision": "float16", **sizes}}
    (engine / "config.json").write_text(json.dumps(config))
    (engine / "llama_float16_tp1_rank0.engine").write_text("plan")
    message = refusal(engine, checkpoint)
    assert "predates versioned engines" in message
    assert "put that for MODEL_ID" in message


def _other_release(engine, use_gpus):
    edit(engine / "config.json", lambda config: config.update(version="1.1.0"))


def _other_gpu(engine, use_gpus):
    use_gpus("8.0")


def _lost_rank(engine, use_gpus):
    (engine / "rank0.engine").unlink()


def _two_gpus(engine, use_gpus):
    use_gpus("9.0", "9.0")


@pytest.mark.parametrize(
    ("spoil", "options", "words"),
    [
        (_other_release, {}, ["1.1.0", PINNED_VERSION]),
        (_other_gpu, {}, ["H100", "capability 9.0", "A100", "capability 8.0"]),
        (_lost_rank, {}, ["lacks rank0.engine"]),
        (_two_gpus, {"num_shard": 2}, ["--num-shard is 2"]),
        (None, {"max_batch_size": 300, "quantize": "fp8"}, ["allows 256", "--quantize is fp8"]),
    ],
)
def test_the_printed_command_mends_the_engine(built, command, use_gpus, spoil, options, words):
    if spoil:
        spoil(built, use_gpus)
    message = refusal(built, **options)
    assert all(word in message for word in words), message
    mend = cure(message)
    command(*mend)
    check(mend[-1], **options)


def test_limits_beyond_the_engines_are_all_named(tmp_path, checkpoint):
    sizes = {"max_seq_len": 128, "max_num_tokens": 256, "max_batch_size": 4}
    engine = write_engine(tmp_path / "e", checkpoint, **sizes)
    asked = {"max_input_tokens": 200, "max_total_tokens": 300, "max_batch_prefill_tokens": 999}
    message = refusal(engine, checkpoint, **asked)
    for flag, ceiling in (("input", 127), ("total", 128), ("batch-prefill", 256)):
        assert re.search(rf"--max-{flag}-tokens is \d+, and the engine allows {ceiling}\.", message)
    assert "--max-total-tokens 300 --max-batch-prefill-tokens 999" in message


def test_too_few_gpus(tmp_path, checkpoint, use_gpus):
    engine = write_engine(tmp_path / "e", checkpoint, tp_size=4)
    use_gpus("9.0", "9.0", "9.0")
    message = refusal(engine, checkpoint)
    assert "4 GPUs are needed, and only 3 can be seen" in message
    assert "--tensor-parallel-size 2 " in message
    use_gpus()
    message = refusal(engine, checkpoint)
    assert "--gpus all" in message
    assert "build-engine" not in message


def test_a_rank_file_that_is_empty_or_a_pointer(tmp_path, checkpoint, use_gpus):
    use_gpus("9.0", "9.0")
    engine = write_engine(tmp_path / "e", checkpoint, pp_size=2)
    check(engine, checkpoint)
    (engine / "rank1.engine").write_text("")
    assert "2 GPUs, and lacks rank1.engine" in refusal(engine, checkpoint)
    (engine / "rank1.engine").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal(engine, checkpoint)


def test_an_engine_that_cannot_batch(tmp_path, checkpoint):
    engine = write_engine(tmp_path / "e", checkpoint, plugin_config={"paged_kv_cache": False})
    assert "without the paged cache" in refusal(engine, checkpoint)


def test_an_engine_of_block_fp8_weights(tmp_path, checkpoint):
    engine = write_engine(
        tmp_path / "e", checkpoint, quantization={"quant_algo": "FP8_BLOCK_SCALES"}
    )
    assert "with --backend llmapi" in refusal(engine, checkpoint)


def test_another_tensorrt(built, library, monkeypatch):
    edit(built / MANIFEST_FILE, lambda manifest: manifest["libraries"].update(tensorrt="10.13.3"))
    declare_package(built.parent, "tensorrt", "10.14.1.48")
    monkeypatch.syspath_prepend(built.parent)
    assert "TensorRT 10.13.3, and 10.14.1.48 is installed" in refusal(built)


@pytest.mark.parametrize(
    ("tokenizer", "fault"),
    [
        ({"words": 200}, "has 201 tokens, and the engine 104"),
        ({"words": 50}, "has 51 tokens, and the engine 104"),
        ({"words": 104}, "has 105 tokens, and the engine 104"),
        ({"words": 103, "added": ("<end>", "<image>")}, None),
    ],
)
def test_a_tokenizer_must_fit_the_vocabulary(
    tmp_path, checkpoint, write_tokenizer, tokenizer, fault
):
    engine = write_engine(tmp_path / "e", checkpoint)
    folder = write_tokenizer(tmp_path / "t", **tokenizer)
    if fault:
        assert fault in refusal(engine, folder)
    else:
        check(engine, folder)


def test_a_manifest_tells_tokenizers_of_one_size_apart(built, tmp_path, write_tokenizer):
    assert "numbers its tokens otherwise" in refusal(
        built, write_tokenizer(tmp_path / "a", 100, "x")
    )
    check(built, write_tokenizer(tmp_path / "b", added=("<eot>", "<tool>")))


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({"speculate": 3}, "llmapi"),
        ({"llmapi_options": Path("a.yaml")}, "llmapi"),
        ({"device": "cpu"}, "embedded"),
        ({"random_weights": True}, "embedded"),
    ],
)
def test_options_of_other_backends_point_there(tmp_path, checkpoint, options, backend):
    engine = write_engine(tmp_path / "e", checkpoint)
    assert f"--backend {backend}" in refusal(engine, checkpoint, **options)


def test_manifests_of_other_versions(built):
    edit(built / MANIFEST_FILE, lambda manifest: manifest["options"].update(from_the_future=1))
    check(built)
    edit(built / MANIFEST_FILE, lambda manifest: manifest.pop("gpu"))
    assert "is damaged" in refusal(built)
    edit(built / MANIFEST_FILE, lambda manifest: manifest.update(format_version=2))
    assert "has format version 2" in refusal(built)


def test_a_broken_file_is_named(tmp_path, checkpoint):
    engine = write_engine(tmp_path / "e", checkpoint)
    edit(checkpoint / "tokenizer.json", lambda tokenizer: tokenizer.update(model=None))
    assert "tokenizer.json holds no vocabulary" in refusal(engine, checkpoint)
    edit(engine / "config.json", lambda config: config.update(pretrained_config=[]))
    assert "config.json is not the configuration of" in refusal(engine, checkpoint)


@pytest.mark.parametrize(
    ("selection", "architectures"),
    [
        (None, ["8.0", "9.0"]),
        ("1,0", ["9.0", "8.0"]),
        ("", []),
        ("1,-1,0", ["9.0"]),
        ("0,5", ["8.0"]),
        ("GPU-10f5", ["9.0"]),
        ("MIG-19d4e8a2-51c6", ["9.0"]),
    ],
)
def test_gpus_follow_cuda_visible_devices(use_gpus, monkeypatch, selection, architectures):
    use_gpus("8.0", "9.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    if selection is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert [gpu.architecture for gpu in visible_gpus()] == architectures


def test_a_gpu_that_this_process_may_not_use_is_not_counted(use_gpus, monkeypatch):
    use_gpus("denied", "9.0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [gpu.name for gpu in visible_gpus()] == ["NVIDIA H100 80GB HBM3"]


def test_a_broken_driver_is_not_taken_for_a_missing_gpu(built, use_gpus):
    use_gpus("mismatch")
    with pytest.raises(UserError, match=r"driver does not work \(.*version mismatch.*reboot"):
        check(built)
    use_gpus()
    with pytest.raises(UserError, match="No GPU is visible"):
        check(built)


def test_the_nvml_stand_in_has_the_librarys_signatures():
    names = [name for name in vars(nvml_stand_in) if name.startswith("nvml")]
    assert names
    for name in names:
        assert signature(getattr(nvml_stand_in, name)) == signature(getattr(pynvml, name)), name


def test_inspect_says_what_an_engine_is_and_whether_it_runs(built, checkpoint, command, use_gpus):
    status, output = command("inspect", built)
    assert status == 0
    for fact in (
        str(checkpoint),
        "LlamaForCausalLM",
        "H100",
        "4095 in a prompt",
        "It can run here.",
    ):
        assert fact in output
    use_gpus("8.9")
    (built / "tokenizer.json").unlink()
    status, output = command("inspect", built)
    assert status == 1
    for fact in ("It cannot run here", "L40S", "--tokenizer-name", "tgi-trtllm build-engine"):
        assert fact in output
    with pytest.raises(UserError, match="holds no engine"):
        command("inspect", checkpoint)


def test_adapters_need_an_engine_that_was_built_for_them(built, command, checkpoint, library):
    rebuild = cure(refusal(built, enable_lora=True))
    assert rebuild[rebuild.index("--max-lora-rank") + 1] == "16"
    command(*rebuild)
    engine = Path(rebuild[-1])
    assert check(engine, enable_lora=True) == check(built)
    assert "LoRA adapters up to rank 16" in command("inspect", engine)[1]
    assert "engine allows 16" in refusal(engine, enable_lora=True, max_lora_rank=32)
    assert calls(library, "build")[-1]["arguments"]["peft_cache_config"]["max_adapter_size"] == 16

    # The Executor would skip a module that the engine lacks, or all of them without the plugin.
    edit(
        engine / "config.json",
        lambda c: c["build_config"]["lora_config"]["lora_target_modules"].pop(),
    )
    assert "not built for LoRA adapters" in refusal(engine, enable_lora=True)


def test_only_some_architectures_are_built_for_adapters(command, write_checkpoint, tmp_path):
    flags = [
        "--model-id",
        write_checkpoint(architectures=["GPT2LMHeadModel"]),
        "-o",
        tmp_path / "e",
    ]
    with pytest.raises(UserError, match="--backend embedded"):
        command("build-engine", *flags, "--max-lora-rank", 8, "--dry-run")
