"""Experts and block-scaled weights stay as small as they were saved, and compute the same."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.embedded.block_fp8 import BLOCK_FP8, save_block_fp8
from tests.embedded.checkpoints import VARIANTS, edit_config, save_random
from tests.embedded.driving import (
    answer,
    answer_all,
    assert_greedy,
    greedy_errors,
    load,
    random_prompt,
)
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.kernels.operands import FP8

REQUEST = Request(1, random_prompt(70), 6)
MXFP4 = {"quant_method": "mxfp4"}


def save_mxfp4(folder):
    """Returns a reference with the weights as transformers unpacks them."""
    reference = save_random(folder, "gpt-oss")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
        reference.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, quantization_config=MXFP4)
    return reference


def experts_of(engine, layer=2):
    block = engine.worker.model.blocks[layer]
    return (
        block.feed_forward.experts if hasattr(block, "feed_forward") else block.experts.moe.experts
    )


def test_mxfp4_experts_stay_in_4_bits(tmp_path):
    reference = save_mxfp4(tmp_path)
    engine = load(tmp_path)
    assert experts_of(engine).gate_up.values.nbytes == 6 * 128 * 96 // 2
    assert_greedy(reference, REQUEST, answer_all(engine, [REQUEST])[0], 1e-3)


@pytest.mark.parametrize("has_fp8", [False, True])
@pytest.mark.parametrize(
    "variant",
    [one for one in ("qwen3-moe", "qwen3.5-moe", "gemma4-moe", "deepseek-v3") if one in VARIANTS],
)
def test_block_fp8_stays_in_8_bits_where_the_device_has_it(tmp_path, variant, has_fp8):
    reference = save_block_fp8(tmp_path, variant)
    engine = load(tmp_path, {"has_fp8": has_fp8})
    if has_fp8:
        assert experts_of(engine).down.values.dtype == FP8
        assert engine.worker.model.blocks[1].mixer.output.weight.values.dtype == FP8
    assert engine.worker.model.unrounded_tokens is None
    assert_greedy(reference, REQUEST, answer_all(engine, [REQUEST])[0], 1e-3)


def test_an_expert_that_the_quantizer_left_out(tmp_path):
    reference = save_block_fp8(tmp_path, "qwen3-moe", ignored=("experts.3.up_proj.weight",))
    engine = load(tmp_path, {"has_fp8": True})
    _, (rounded, left_out) = experts_of(engine).gate_up.modules
    assert (len(rounded.weight), rounded.weight.values.dtype, len(left_out.weight)) == (5, FP8, 1)
    assert_greedy(reference, REQUEST, answer_all(engine, [REQUEST])[0], 1e-3)


def test_modules_beside_one_that_was_left_out_stay_in_8_bits(tmp_path):
    reference = save_block_fp8(tmp_path, "qwen2", ignored=("k_proj.weight", "up_proj.weight"))
    engine = load(tmp_path, {"has_fp8": True})
    block = engine.worker.model.blocks[0]
    (queries, _, values), (gates, _) = block.mixer.qkv.parts, block.feed_forward.gate_up.parts
    assert {one.weight.values.dtype for one in (queries, values, gates)} == {FP8}
    assert_greedy(reference, REQUEST, answer_all(engine, [REQUEST])[0], 1e-3)


@pytest.mark.parametrize("variant", ["mixtral", "granite-moe", "gpt-oss"])
def test_quantize_fp8_halves_experts_too(tmp_path, variant):
    reference = save_random(tmp_path, variant, initializer_range=0.05)
    engine = load(tmp_path, quantize="fp8")
    assert experts_of(engine).gate_up.values.dtype == experts_of(engine).down.values.dtype == FP8
    errors, _ = greedy_errors(reference, REQUEST.prompt, answer_all(engine, [REQUEST])[0])
    assert 0 < errors.median() < 0.1


@pytest.mark.parametrize(
    ("variant", "declared", "dtype"),
    [("gpt-oss", MXFP4, torch.uint8), ("qwen3-moe", BLOCK_FP8, FP8)],
)
def test_random_weights_are_in_the_declared_format(tmp_path, variant, declared, dtype):
    save_random(tmp_path, variant)
    edit_config(tmp_path, quantization_config=declared)
    engine = load(tmp_path, {"has_fp8": True}, random_weights=True)
    assert experts_of(engine).gate_up.values.dtype == dtype
    assert answer(engine, random_prompt(9), 3).end == "length"


_LAYER = "model.language_model.layers"
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
_MIXED = {
    f"{_LAYER}.0.self_attn.o_proj": {"quant_algo": "FP8"},
    f"{_LAYER}.0.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
}


@pytest.mark.parametrize(
    ("declared", "bits"),
    [
        (BLOCK_FP8 | {"modules_to_not_convert": ["mlp.gate", "layers.*.self_attn"]}, [32, 8, 8]),
        (_NVFP4 | {"ignore": [f"{_LAYER}.0.self_attn*", "*.mlp.down_proj"]}, [32, 4, 32]),
        (_NVFP4 | {"exclude_modules": ["model.layers.0*"]}, [32, 32, 4]),
        (_NVFP4 | {"ignore": ["re:.*experts", "own_proj"]}, [4, 32, 4]),
        ({"quant_method": "gptq", "group_size": 32, "dynamic": {"-:.*attn.*": {}}}, [32, 4, 4]),
        (_NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": _MIXED}, [8, 4, 32]),
    ],
)
def test_random_weights_follow_the_settings_for_each_module(tmp_path, declared, bits):
    """Of the first layer's attention and experts, and the second's MLP."""
    save_random(tmp_path, "qwen3-moe", head_dim=16)
    edit_config(tmp_path, quantization_config=declared)
    engine = load(tmp_path, {"has_fp8": True}, random_weights=True)
    first, second, _ = engine.worker.model.blocks
    weights = (
        first.mixer.output.weight,
        first.feed_forward.experts.down,
        second.feed_forward.down.weight,
    )
    values = [one if isinstance(one, torch.Tensor) else one.values for one in weights]
    assert [
        8 * one.nbytes // (96 * size) for one, size in zip(values, (96, 6 * 32, 160), strict=True)
    ] == bits
    assert answer(engine, random_prompt(9), 3).end == "length"
