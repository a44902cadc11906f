"""Checkpoints as people save them, FP8 ones included, and options that cannot be honoured."""

import json
import shutil
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch.nn.functional import max_pool2d

from tests.embedded.checkpoints import edit_config, random_model, save_random
from tests.embedded.driving import answer_all, assert_greedy, greedy_errors, load, random_prompt
from tests.embedded.other_checkpoints import save_other
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.config import resolve
from tgi_trtllm._embedded.kernels.operands import FP8
from tgi_trtllm._embedded.weights.formats.fp8 import Fp8Linear
from tgi_trtllm._embedded.worker.memory import explaining_out_of_memory, spare_bytes
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import BackendOptions

REQUEST = Request(1, random_prompt(80), 8)


def assert_serves(folder, reference, **options):
    assert_greedy(reference, REQUEST, answer_all(load(folder, **options), [REQUEST])[0])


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


def test_an_index_may_list_more_files_beside_a_whole_one(copy, tiny):
    """As llm-compressor has left an MTP head and a vision tower."""
    tensors = load_file(tiny.folder / "model.safetensors")
    save_file({"lm_head.weight": tensors.pop("lm_head.weight")}, copy / "more.safetensors")
    save_file(tensors, copy / "model.safetensors")
    files = dict.fromkeys(tensors, "model.safetensors") | {"lm_head.weight": "more.safetensors"}
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_serves(copy, tiny.reference)


def test_an_index_of_an_earlier_save_is_ignored(copy, tiny):
    files = {"lm_head.weight": "model-00001-of-00002.safetensors"}
    (copy / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_serves(copy, tiny.reference)


def test_a_tied_embedding_may_be_saved_as_the_head(tmp_path):
    reference = save_random(tmp_path, "llama-tied-biased")
    save_model(reference, tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight" not in load_file(tmp_path / "model.safetensors")
    assert_serves(tmp_path, reference)


def test_a_missing_head_is_an_error_unless_it_is_tied(tmp_path):
    save_random(tmp_path, "llama-tied-biased")
    edit_config(tmp_path, tie_word_embeddings=False)
    with pytest.raises(UserError, match=r"no tensor lm_head\.weight"):
        load(tmp_path)


def test_a_decoder_that_was_saved_for_embeddings_is_refused_as_such(tmp_path):
    random_model("llama").model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="An embedding model or a classifier has none"):
        load(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mixtral", "phi"])
def test_a_loaded_model_does_not_follow_its_file(tmp_path, family):
    reference = save_other(tmp_path, family)
    engine = load(tmp_path)
    with (file := tmp_path / "model.safetensors").open("r+b") as in_place:
        in_place.write(bytes(file.stat().st_size))
    assert_greedy(reference, REQUEST, answer_all(engine, [REQUEST])[0])


def test_pickled_weights_need_trust(copy, tiny):
    torch.save(load_file(copy / "model.safetensors"), copy / "pytorch_model.bin")
    (copy / "model.safetensors").unlink()
    with pytest.raises(UserError, match="--trust-remote-code"):
        load(copy)
    assert_serves(copy, tiny.reference, trust_remote_code=True)
    (copy / "pytorch_model.bin").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"Cannot read the weights in .*pytorch_model"):
        load(copy, trust_remote_code=True)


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
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "with bitsandbytes"),
        ({}, {"quantize": "gptq"}, "no --quantize gptq"),
        ({}, {"num_shard": 7}, "only 6 heads .* any number from 1 to 6"),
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


def pretend_gpu(monkeypatch, name, major, minor):
    gpu = SimpleNamespace(
        name=name, major=major, minor=minor, multi_processor_count=108, total_memory=2**36
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: gpu.name)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)


@pytest.mark.parametrize(
    ("family", "major", "dtype"),
    [
        ("llama", 8, torch.float16),
        ("llama", 7, torch.float16),
        ("gemma3", 8, torch.bfloat16),
        ("gemma3_text", 7, torch.float32),
    ],
)
def test_float16_is_no_default_for_a_family_that_overflows_it(monkeypatch, family, major, dtype):
    pretend_gpu(monkeypatch, "GPU", major, 0)
    saved = {"model_type": family, "torch_dtype": "float16"}
    assert resolve(BackendOptions(), saved).dtype == dtype
    assert resolve(BackendOptions(dtype="float16"), saved).dtype == torch.float16


@pytest.mark.parametrize("flag", ["quantize", "kv_cache_dtype"])
def test_a_gpu_without_fp8_refuses_it(monkeypatch, flag):
    pretend_gpu(monkeypatch, "A100", 8, 0)
    assert resolve(BackendOptions(), {}).dtype == torch.bfloat16
    with pytest.raises(UserError, match=r"8\.9 or more .* A100 has 8\.0"):
        resolve(BackendOptions(**{flag: "fp8"}), {})
    assert resolve(BackendOptions(quantize="fp8-weight-only"), {}).quantize


@pytest.mark.parametrize(("free", "fraction", "spare"), [(20, 1.0, 19), (70, 0.5, 29)])
def test_the_slack_is_set_aside_once(monkeypatch, free, fraction, spare):
    """A GPU of 80 GiB, of which the engine holds 10."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free * 2**30, 80 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 10 * 2**30)
    config = resolve(BackendOptions(device="cpu", cuda_memory_fraction=fraction), {})
    assert spare_bytes(config) == spare * 2**30


@pytest.mark.parametrize(
    ("saved", "has_fp8", "cure"),
    [
        ({}, False, "a 4-bit build of the model, or more GPUs with --num-shard"),
        ({}, True, "--quantize fp8, a 4-bit build"),
        ({"quantization_config": {"quant_method": "fp8"}}, True, "a 4-bit build"),
        ({"quantization_config": {"quant_method": "awq"}}, True, "a smaller model, or more GPUs"),
        ({"model_type": "idefics3", "text_config": {}}, False, "--language-model-only, a 4-bit"),
        ({"model_type": "phi"}, True, "a smaller model, or a TensorRT-LLM backend"),
    ],
)
def test_a_model_that_does_not_fit_is_told_the_sizes_and_what_helps_it(
    tmp_path, monkeypatch, saved, has_fp8, cure
):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | saved))
    config = replace(resolve(BackendOptions(device="cpu"), {}), has_fp8=has_fp8)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 12 * 2**30))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 10 * 2**30)
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(15 * 2**30)
    with (
        pytest.raises(UserError, match=rf"11\.0 of its 12\.0 GiB.* take 15\.0 GiB\. Use {cure}"),
        explaining_out_of_memory(tmp_path, config),
    ):
        raise torch.OutOfMemoryError


def test_experts_saved_as_one_tensor(tmp_path):
    reference = save_random(tmp_path, "mixtral")
    tensors = load_file(tmp_path / "model.safetensors")
    for layer in range(3):
        old, new = (f"model.layers.{layer}.{name}" for name in ("block_sparse_moe", "mlp"))
        w1, w2, w3 = (
            torch.stack([tensors.pop(f"{old}.experts.{index}.{name}.weight") for index in range(4)])
            for name in ("w1", "w2", "w3")
        )
        tensors[f"{new}.experts.gate_up_proj"] = torch.cat([w1, w3], dim=1)
        tensors[f"{new}.experts.down_proj"] = w2
        tensors[f"{new}.gate.weight"] = tensors.pop(f"{old}.gate.weight")
    save_file({name: t.clone() for name, t in tensors.items()}, tmp_path / "model.safetensors")
    assert_serves(tmp_path, reference)


def compressed(*schemes, **more):
    groups = {
        f"group_{index}": {"weights": {"type": "float", "num_bits": 8} | scheme}
        for index, scheme in enumerate(schemes)
    }
    return {"quant_method": "compressed-tensors", "config_groups": groups} | more


def rotated(*locations):
    steps = [{"targets": ["Linear"], "location": location} for location in locations]
    return compressed({}, transform_config={"config_groups": {"v": {"apply": steps}}})


class Saved(NamedTuple):
    declared: dict
    blocks: tuple = ((None, None),)
    """The rows and columns that share a scale, in turn for each weight. None is all of them."""
    cache_scale: str = "{0}_scale"
    suffix: str = "_scale"
    dtype: torch.dtype = FP8


BY_ROWS = (1, None)
MODELOPT = {"quant_method": "modelopt"}
W4A8 = {"quant_algo": "W4A8_AWQ"}
AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}
FP8_FORMATS = {
    "modelopt": Saved(MODELOPT | {"quant_algo": "FP8"}, cache_scale="{0}_proj.{0}_scale"),
    "modelopt-blocks": Saved(MODELOPT | {"quant_algo": "fp8_pb_wo"}, ((128, 128),)),
    "modelopt-squeezed": Saved(MODELOPT | {"quant_algo": "FP8_PB_WO"}, ((128, 128),)),
    "compressed-tensors": Saved(rotated("weight_input", "weight_output"), (BY_ROWS,)),
    "preset": Saved(
        compressed(config_groups={"FP8": ["Linear"]}), cache_scale="{0}_proj.output_scale"
    ),
    "mixed": Saved(compressed({"block_structure": "32x32"}, {}), ((32, 32), BY_ROWS)),
    "blocks": Saved(
        {"quant_method": "fp8", "weight_block_size": [64, 32]}, ((64, 32),), suffix="_scale_inv"
    ),
    "e8m0": Saved(
        {"quant_method": "fp8", "weight_block_size": [64, 32]}, ((64, 32),), suffix="_scale_inv"
    ),
    "ministral": Saved(
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        suffix="_scale_inv",
    ),
    "e5m2": Saved({"quant_method": "fp8"}, dtype=torch.float8_e5m2),
    "cache-only": Saved(compressed(kv_cache_scheme={"type": "float", "num_bits": 8}), ()),
}


def save_fp8(folder, kind):
    """Returns a reference that holds the rounded weights in float32. One layer is on the ignore
    list, though it is merged with others that are not."""
    reference, saved = save_random(folder, "llama"), FP8_FORMATS[kind]
    tensors = load_file(folder / "model.safetensors")
    ignored = "model.layers.2.self_attn.k_proj"
    names = [name for name in tensors if name.endswith("_proj.weight") and ignored not in name]
    for name, block in zip(names, cycle(saved.blocks)):
        weight = reference.get_parameter(name)
        size = [side or whole for side, whole in zip(block, weight.shape, strict=True)]
        scale = max_pool2d(weight.abs()[None], size, ceil_mode=True)[0] / 448
        spread = torch.kron(scale, torch.ones(size))[: len(weight), : weight.shape[1]]
        if kind == "e8m0":
            scale = scale.log2().ceil().exp2()
            spread = spread.log2().ceil().exp2()
        shapes = {"modelopt": (), "ministral": (), "modelopt-blocks": (len(scale), 1, -1, 1)}
        shapes["modelopt-squeezed"] = scale.squeeze().shape
        tensors[name] = (weight / spread).to(saved.dtype)
        tensors[name + saved.suffix] = scale.reshape(shapes.get(kind, scale.shape))
        if kind == "e8m0":
            tensors[name + saved.suffix] = scale.to(torch.float8_e8m0fnu)
        if kind == "ministral":
            tensors[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.5)
        weight.copy_(tensors[name].float() * spread)
    for layer in range(3):
        for which, scale in {"k": 0.02, "v": 0.03}.items():
            name = f"model.layers.{layer}.self_attn.{saved.cache_scale.format(which)}"
            tensors[name] = torch.tensor(scale)
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=saved.declared | {"ignore": ["lm_head", ignored]})
    return reference


@pytest.mark.parametrize("kind", FP8_FORMATS)
def test_fp8_checkpoints_load_with_their_scales(tmp_path, kind):
    reference = save_fp8(tmp_path, kind)
    assert_serves(tmp_path, reference)
    engine = load(tmp_path, kv_cache_dtype="fp8")
    assert {(layer.key_scale, layer.value_scale) for layer in engine.worker.model.attention} == {
        (torch.tensor(0.02).item(), torch.tensor(0.03).item())
    }


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (rotated("input", "weight_input"), "rotates its activations"),
        (compressed({"symmetric": False}), "8-bit float weights with zero points"),
        (
            compressed({"group_size": 32}, format="mxfp8-quantized"),
            "8-bit float weights in groups of 32",
        ),
        (compressed({}, {"num_bits": 6}), "quantized with 6-bit float"),
        (compressed(config_groups={"W3A16": ["Linear"]}), "quantized with W3A16"),
        (compressed({"type": "int", "num_bits": 4, "actorder": "group"}), "activation order"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, "activation order"),
        ({"quant_method": "gptq", "bits": 8}, "gptq to 8 bits"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 3}}}, "gptq to 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "layout marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "layout gemv"),
        ({"quant_method": "awq", "bits": 4, "format": "gemv_fast"}, "layout gemv_fast"),
        (AUTO_ROUND | {"data_type": "mx_int"}, "auto-round to mx_int"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotates its activations"),
        (compressed({"block_structure": [8, 8]}, {"block_structure": [4, 8]}), "several sizes"),
        (compressed({"block_structure": [8]}), "malformed"),
        (compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse weights"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": W4A8}}, "with W4A8_AWQ"),
        ({"load_in_8bit": False, "load_in_4bit": True}, "with bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "a method that it does not name"),
        ("fp8", "malformed"),
    ],
)
def test_quantization_that_would_compute_wrongly_is_refused(copy, declared, message):
    edit_config(copy, quantization_config=declared)
    with pytest.raises(UserError, match=message):
        load(copy)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("q_proj.pre_quant_scale", torch.ones(96), "smooths its activations"),
        ("q_proj.weight_scale", torch.ones(1, 96), r"scales of shape \[1, 96\]"),
        ("q_proj.weight_scale", torch.ones(96, 1, dtype=torch.uint8), "uint8 scales"),
        ("k_proj.k_scale", torch.tensor(0.0), "never calibrated"),
    ],
)
def test_scales_that_would_compute_wrongly_are_refused(tmp_path, name, tensor, message):
    save_fp8(tmp_path, "modelopt")
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {f"model.layers.0.self_attn.{name}": tensor}, file)
    with pytest.raises(UserError, match=message):
        load(tmp_path, kv_cache_dtype="fp8")


def test_older_modelopt_declares_itself_only_in_a_file_of_its_own(tmp_path):
    def declare(algorithm):
        declared = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))

    reference = save_fp8(tmp_path, "modelopt-blocks")
    edit_config(tmp_path, ["quantization_config"])
    declare("W4A8_AWQ")
    with pytest.raises(UserError, match="quantized with W4A8_AWQ"):
        load(tmp_path)
    declare("FP8_PB_WO")
    assert_serves(tmp_path, reference)
    edit_config(tmp_path, model_type="gemma2")
    with pytest.raises(UserError, match="Serve the unquantized checkpoint"):
        load(tmp_path)


@pytest.mark.parametrize("kind", ["modelopt", "compressed-tensors"])
def test_fp8_weights_stay_as_saved_where_they_can_be_multiplied(tmp_path, monkeypatch, kind):
    reference = save_fp8(tmp_path, kind)
    # With no activation rounded, this is exact.
    monkeypatch.setattr(Fp8Linear, "rounds", lambda *_: False)
    engine, request = load(tmp_path, {"has_fp8": True}), Request(1, random_prompt(6), 6)
    assert engine.worker.model.blocks[0].mixer.qkv.weight.values.dtype == FP8
    assert_greedy(reference, request, answer_all(engine, [request])[0])


def test_fp8_stays_close_on_the_real_model(default_model, reference):
    prompt = reference.tokenizer.encode("The three largest rivers of Europe are the")
    engine = load(default_model, quantize="fp8", kv_cache_dtype="fp8")
    [answered] = answer_all(engine, [Request(1, prompt, 4)])
    misreported, _ = greedy_errors(reference.model, prompt, answered)
    assert 0 < misreported.mean() < 0.3
