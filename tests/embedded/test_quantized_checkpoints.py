"""Checkpoints that the formats' own tools packed give what transformers does on the weights that
those tools unpack."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass
from itertools import starmap
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.embedded.checkpoints import BEYOND_LLAMA, edit_config, save_random
from tests.embedded.driving import answer, answer_all, assert_greedy, load, random_prompt
from tests.support.models import model_folder
from tgi_trtllm._contract import Request
from tgi_trtllm._errors import UserError

FORMATS = [
    "awq",
    "gptq",
    "gptq_v2",
    "W4A16+W4A16_ASYM",
    "W8A8+FP8_DYNAMIC+W8A16",
    "FP8_BLOCK+FP8",
    "MXFP4",
    "NVFP4",
    "modelopt",
]
# A dense layer between two with experts. No width is a multiple of 128.
SHAPE = {"vocab_size": 224, "head_dim": 32, "moe_intermediate_size": 96, "initializer_range": 0.05}
ALIGNED = {"llama-tied-biased": {"vocab_size": 224}, "gpt-oss": {"initializer_range": 0.1}}
FAMILIES = ["llama-tied-biased", "mixtral", "qwen2", "smollm3", *BEYOND_LLAMA]
MIXED = "W4A16_ASYM+W8A8+W4A16"
SCATTERED = "W4A16_ASYM+W8A8+MXFP4,scattered"
LAYOUTS = [
    *((family, SCATTERED) for family in ("qwen3.5-moe", "gpt-oss", "gemma4-e", "deepseek-v3")),
    ("llama-tied-biased", "awq,scattered"),
    ("gemma4-moe", f"{MIXED},stacked"),
    ("gemma4-moe", "modelopt,stacked"),
    ("granite-moe", f"{MIXED},stacked"),
    ("granite-moe", "FP8_DEFAULT_CFG,exported"),
    ("gpt-oss", "NVFP4_DEFAULT_CFG,exported"),
    ("gpt-oss", "FP8_PER_CHANNEL_PER_TOKEN_CFG,exported"),
    ("llama", "INT8_WEIGHT_ONLY_CFG,exported"),
]
ONE_FOR_EACH_TOOL = ["gptq", "W4A16", "modelopt"]
LIKE_A_GPU = {"has_fp8": True}
PROJECT = Path(__file__).parents[2]
REQUEST = Request(1, random_prompt(20), 3)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    if not (tools := PROJECT / ".venv/quantizers").is_dir():
        pytest.skip("needs the formats' tools, which `make test` installs")
    root = tmp_path_factory.mktemp("formats")
    for name in FORMATS:
        save_random(root / name, "qwen3-moe", **SHAPE)
    for name in ("gptq,symmetric", "gptq_v2,symmetric"):
        save_random(root / name, "llama", vocab_size=224)
    for family in FAMILIES:
        save_random(root / family / MIXED, family)
    for family, name in LAYOUTS:
        save_random(root / family / name, family, **ALIGNED.get(family, {}))
    for name in ONE_FOR_EACH_TOOL:
        shutil.copytree(model_folder(), root / "trained" / name, copy_function=os.symlink)
    folders = [path.parent for path in root.rglob("config.json")]
    result = subprocess.run(
        [sys.executable, "-m", "tests.embedded.quantizers", *folders],
        cwd=PROJECT,
        env=os.environ | {"PYTHONPATH": str(tools)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    yield root
    shutil.rmtree(root)


@pytest.fixture(autouse=True)
def unrounded(monkeypatch):
    monkeypatch.setattr("tgi_trtllm._embedded.weights.formats.fp8.Fp8Linear.rounds", lambda *_: 0)


def assert_serves(engine, folder):
    reference = AutoModelForCausalLM.from_pretrained(folder / "unpacked", dtype=torch.float32)
    # compressed-tensors unpacks NVFP4 to bfloat16.
    tolerance = 0.02 if folder.name == "NVFP4" else 2e-4
    assert_greedy(reference, REQUEST, answer_all(engine, [REQUEST])[0], tolerance)


def weight_bytes(value):
    if torch.is_tensor(value):
        return value.nbytes
    if isinstance(value, tuple | list):
        return sum(map(weight_bytes, value))
    names = [field.name for field in fields(value)] if is_dataclass(value) else []
    return sum(weight_bytes(getattr(value, name)) for name in names if name != "rope")


def assert_stays_small(engine, folder):
    model, saved = engine.worker.model, load_file(folder / "quantized/model.safetensors")
    own_head = model.head if model.head.weight is not model.embedding.table else None
    held = weight_bytes([model.embedding, model._layer_embedding, *model.blocks, own_head])
    assert held < 1.1 * sum(tensor.nbytes for tensor in saved.values())


def rewritten(source, folder, change):
    """A copy of the quantized checkpoint, in which `change` has had each name and tensor."""
    shutil.copytree(source / "quantized", folder, dirs_exist_ok=True)
    tensors = load_file(source / "quantized/model.safetensors")
    save_file(dict(starmap(change, tensors.items())), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_widened_on_the_cpu(checkpoints, name):
    assert_serves(load(checkpoints / name / "quantized"), checkpoints / name)


@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_small_elsewhere(checkpoints, name):
    folder = checkpoints / name / "quantized"
    engine = load(folder, LIKE_A_GPU)
    assert_serves(engine, checkpoints / name)
    model, saved = engine.worker.model, load_file(folder / "model.safetensors")
    held = sum(map(weight_bytes, [*model.blocks, model.head]))
    assert held < 1.1 * sum(tensor.nbytes for key, tensor in saved.items() if "embed" not in key)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_reads_them(checkpoints, family):
    folder = checkpoints / family / MIXED
    assert_serves(load(folder / "quantized", LIKE_A_GPU), folder)


@pytest.mark.parametrize(("family", "name"), LAYOUTS)
def test_other_layouts_and_mixtures_stay_small(checkpoints, family, name):
    folder = checkpoints / family / name
    engine = load(folder / "quantized", LIKE_A_GPU)
    assert_serves(engine, folder)
    assert_stays_small(engine, folder)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gpt-oss", SCATTERED),
        ("gpt-oss", "NVFP4_DEFAULT_CFG,exported"),
        ("granite-moe", f"{MIXED},stacked"),
        ("llama-tied-biased", "awq,scattered"),
    ],
)
def test_ranks_share_those_too(checkpoints, two_ranks, family, name):
    folder = checkpoints / family / name
    with two_ranks(folder / "quantized", LIKE_A_GPU) as engine:
        assert_serves(engine, folder)


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("gemma4-moe", r"\.experts\.", ".moe.experts."),
        ("mixtral", "block_sparse_moe.experts", "mlp.experts"),
        ("qwen3.5", r"^model\.", "model." + "language_model." * 3),
    ],
)
def test_names_that_other_tools_give(checkpoints, tmp_path, family, old, new):
    source = checkpoints / family / MIXED
    rewritten(source, tmp_path, lambda name, tensor: (re.sub(old, new, name), tensor))
    assert_serves(load(tmp_path, LIKE_A_GPU), source)


@pytest.mark.parametrize(
    ("name", "named"), [("gptq_v2,symmetric", "gptq"), ("gptq,symmetric", "gptq_v2")]
)
def test_symmetric_gptq_that_names_the_other_convention(checkpoints, tmp_path, name, named):
    folder = shutil.copytree(checkpoints / name / "quantized", tmp_path / "copy")
    declared = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
    edit_config(folder, quantization_config=declared | {"checkpoint_format": named})
    assert_serves(load(folder, LIKE_A_GPU), checkpoints / name)


@pytest.mark.parametrize(
    ("name", "declared"),
    [
        ("gptq", {"packing_format": "auto_round:gptq"}),
        ("gptq_v2", {"packing_format": "auto_round:gptqmodel", "sym": False}),
        ("MXFP4", {"packing_format": "auto_round:llm_compressor", "data_type": "mx_fp"}),
    ],
)
def test_auto_rounds_own_config(checkpoints, tmp_path, name, declared):
    folder = shutil.copytree(checkpoints / name / "quantized", tmp_path / "copy")
    left_out = {"extra_config": {"router": {"bits": 16, "data_type": "float"}}}
    usual = {"quant_method": "auto-round", "bits": 4, "group_size": 32}
    edit_config(folder, quantization_config=usual | left_out | declared)
    assert_serves(load(folder, LIKE_A_GPU), checkpoints / name)


def test_a_wrapper_may_declare_it_in_its_text_config(checkpoints, tmp_path):
    source = checkpoints / "qwen3.5" / MIXED
    folder = shutil.copytree(source / "quantized", tmp_path / "copy")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    assert_serves(load(folder, LIKE_A_GPU), source)


@pytest.mark.parametrize("name", ONE_FOR_EACH_TOOL)
def test_a_trained_model(checkpoints, name):
    folder = checkpoints / "trained" / name
    assert_serves(load(folder / "quantized", LIKE_A_GPU, max_batch_total_tokens=64), folder)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("ranks", ["two_ranks", "three_ranks"])
def test_ranks_cut_through_groups(request, checkpoints, name, ranks):
    # Followers would round activations to FP8, so that format's weights are widened.
    settings = None if "FP8" in name else LIKE_A_GPU
    with request.getfixturevalue(ranks)(checkpoints / name / "quantized", settings) as engine:
        assert_serves(engine, checkpoints / name)


@pytest.mark.parametrize("name", FORMATS)
def test_random_weights_are_as_small(checkpoints, name):
    engine = load(checkpoints / name / "quantized", LIKE_A_GPU, random_weights=True)
    assert engine.worker.model.blocks[0].feed_forward.experts.down.values.itemsize == 1
    assert answer(engine, random_prompt(9), 3).end == "length"


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("gptq", "g_idx", "activation order"),
        ("W4A16+W4A16_ASYM", "weight_g_idx", r"unknown meaning \(.*o_proj\.weight_g_idx"),
        ("awq", "lora_A", r"unknown meaning \(.*o_proj\.lora_A"),
    ],
)
def test_a_tensor_that_changes_the_weights_is_never_ignored(
    checkpoints, tmp_path, name, tensor, message
):
    folder = shutil.copytree(checkpoints / name / "quantized", tmp_path / "copy")
    tensors = load_file(checkpoints / name / "quantized/model.safetensors")
    tensors[f"model.layers.1.self_attn.o_proj.{tensor}"] = torch.arange(192, dtype=torch.int32) % 6
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load(folder)


def test_groups_that_the_config_does_not_declare_are_refused(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints / "awq/quantized", tmp_path / "copy")
    edit_config(folder, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 64})
    with pytest.raises(UserError, match="3 groups of 96 inputs"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "file", "declared"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_older_tools_declare_it_only_in_a_file_of_their_own(
    checkpoints, tmp_path, name, file, declared
):
    folder = shutil.copytree(checkpoints / name / "quantized", tmp_path / "copy")
    edit_config(folder, ["quantization_config"])
    (folder / file).write_text(json.dumps(declared))
    assert_serves(load(folder, LIKE_A_GPU), checkpoints / name)
