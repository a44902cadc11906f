"""Checkpoints as people save them, FP8 ones included, and options that cannot be honoured."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.embedded.checkpoints import random_model, save_random
from tests.embedded.driving import answer_all, assert_greedy, greedy_errors, load, random_prompt
from tgi_trtllm._backends.contract import Request
from tgi_trtllm._backends.embedded.kernels.operands import FP8
from tgi_trtllm._backends.embedded.settings import resolve
from tgi_trtllm._backends.options import BackendOptions
from tgi_trtllm._errors import UserError

REQUEST = Request(1, random_prompt(80), 8)


def assert_serves(folder, reference, **options):
    assert_greedy(reference, REQUEST, answer_all(load(folder, **options), [REQUEST])[0])


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if key not in drop}
    (folder / "config.json").write_text(json.dumps(kept))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny.folder, tmp_path / "copy")


@pytest.mark.parametrize("written_by", [4, 5])
def test_rope_settings_of_either_transformers(tmp_path, written_by):
    reference = save_random(tmp_path, "llama3-rope")
    scaling = {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    if written_by == 4:
        edit_config(tmp_path, ["rope_parameters", "head_dim"], rope_theta=500, rope_scaling=scaling)
    else:
        parameters = scaling | {"rope_theta": 500}
        edit_config(tmp_path, ["rope_theta", "rope_scaling"], rope_parameters=parameters)
    assert_serves(tmp_path, reference)


def test_shards_and_a_stray_file_beside_them(tmp_path):
    reference = random_model("llama")
    reference.save_pretrained(tmp_path, max_shard_size="200KB")
    save_file({"model.norm.weight": torch.zeros(96)}, tmp_path / "other.safetensors")
    assert_serves(tmp_path, reference)
    next(tmp_path.glob("model-00002*")).unlink()
    with pytest.raises(UserError, match=r"Cannot read the weights in .*model-00002"):
        load(tmp_path)


def test_a_missing_head_is_an_error_unless_it_is_tied(tmp_path):
    save_random(tmp_path, "llama-tied-biased")
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(UserError, match=r"no tensor lm_head\.weight"):
        load(tmp_path)


def test_pickled_weights_need_trust(copy, tiny):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(UserError, match="--trust-remote-code"):
        load(copy)
    assert_serves(copy, tiny.reference, trust_remote_code=True)


def test_random_weights_need_no_checkpoint(copy):
    (copy / "model.safetensors").unlink()
    with pytest.raises(UserError, match="--random-weights"):
        load(copy)
    first, second = (answer_all(load(copy, random_weights=True), [REQUEST]) for _ in range(2))
    assert first[0].end == "length" and first[0].tokens == second[0].tokens


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"hidden_size": "96"}, {}, '"hidden_size" to be a positive whole number'),
        ({"intermediate_size": 176}, {}, r"gate_proj.weight is .*\[160, 96\]"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "incomplete RoPE"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, "quantized with awq"),
        ({}, {"quantize": "gptq"}, "no --quantize gptq"),
        ({}, {"num_shard": 2}, "runs on one GPU"),
        ({}, {"device": "cuda:99"}, "PyTorch sees"),
        ({}, {"max_total_tokens": 2000}, "only 1024 positions"),
        ({}, {"max_total_tokens": 100, "max_batch_total_tokens": 64}, "cache holds 64 tokens"),
        ({}, {"max_total_tokens": 100, "max_input_tokens": 100}, "Use 99 or less"),
    ],
)
def test_mistakes_are_named(copy, changes, options, message):
    edit_config(copy, **changes)
    with pytest.raises(UserError, match=message):
        load(copy, **options)


@pytest.mark.parametrize("flag", ["quantize", "kv_cache_dtype"])
def test_a_gpu_without_fp8_refuses_it(monkeypatch, flag):
    a100 = SimpleNamespace(
        name="A100", major=8, minor=0, multi_processor_count=108, total_memory=2**36
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: a100.name)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: a100)
    assert resolve(BackendOptions(), {}).dtype == torch.bfloat16
    with pytest.raises(UserError, match=r"8\.9 or more .* A100 has 8\.0"):
        resolve(BackendOptions(**{flag: "fp8"}), {})


FP8_WEIGHTS = {"type": "float", "num_bits": 8}
FP8_FORMATS = {
    "modelopt": {"quant_method": "modelopt", "quant_algo": "FP8"},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"weights": FP8_WEIGHTS | {"strategy": "channel"}}},
    },
    "blocks": {"quant_method": "fp8", "weight_block_size": [32, 32]},
}


def save_fp8(folder, kind):
    """Returns a reference that holds the rounded weights in float32."""
    reference = save_random(folder, "llama")
    tensors = load_file(folder / "model.safetensors")
    for name, weight in reference.named_parameters():
        if not name.endswith("_proj.weight"):
            continue
        if kind == "blocks":
            scale = weight.abs().unfold(0, 32, 32).unfold(1, 32, 32).amax(dim=(2, 3)) / 448
            spread, suffix = torch.kron(scale, torch.ones(32, 32)), "_scale_inv"
        else:
            largest = weight.abs().max() if kind == "modelopt" else weight.abs().amax(1, True)
            scale = spread = largest / 448
            suffix = "_scale"
        tensors[name], tensors[name + suffix] = (weight / spread).to(FP8), scale
        weight.copy_(tensors[name].float() * spread)
    for layer in range(3):
        for which, scale in {"k": 0.02, "v": 0.03}.items():
            owner = f"{which}_proj." if kind == "modelopt" else ""
            tensors[f"model.layers.{layer}.self_attn.{owner}{which}_scale"] = torch.tensor(scale)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=FP8_FORMATS[kind])
    return reference


@pytest.mark.parametrize("kind", FP8_FORMATS)
def test_fp8_checkpoints_load_with_their_scales(tmp_path, kind):
    reference = save_fp8(tmp_path, kind)
    assert_serves(tmp_path, reference)
    engine = load(tmp_path, kv_cache_dtype="fp8")
    assert {layer.cache_scales for layer in engine._runner._model.attention} == {
        (torch.tensor(0.02).item(), torch.tensor(0.03).item())
    }


@pytest.mark.parametrize("kind", ["modelopt", "compressed-tensors"])
def test_fp8_weights_stay_as_saved_where_they_can_be_multiplied(tmp_path, kind):
    reference = save_fp8(tmp_path, kind)
    # A single row is not rounded, so this is exact.
    one_row = {"max_batch_prefill_tokens": 1, "quantize": "fp8"}
    engine, request = load(tmp_path, **one_row), Request(1, random_prompt(6), 6)
    assert engine._runner._model._layers[0].qkv.weight.dtype == FP8
    assert_greedy(reference, request, answer_all(engine, [request])[0])


def test_fp8_stays_close_on_the_real_model(default_model, reference):
    prompt = reference.tokenizer.encode("The three largest rivers of Europe are the")
    engine = load(default_model, quantize="fp8", kv_cache_dtype="fp8")
    [answered] = answer_all(engine, [Request(1, prompt, 4)])
    misreported, _ = greedy_errors(reference.model, prompt, answered)
    assert 0 < misreported.mean() < 0.3
