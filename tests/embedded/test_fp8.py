"""With FP8 weights, how a prompt is read must not decide whether its activations are rounded."""

import pytest
import torch

from tests.embedded.block_fp8 import W8A8, save_block_fp8
from tests.embedded.checkpoints import edit_config, save_random
from tests.embedded.driving import (
    LIKE_A_GPU,
    answer,
    answer_all,
    assert_greedy,
    assert_same,
    greedy_errors,
    load,
    random_prompt,
)
from tgi_trtllm._contract import Request

BLOCKS = {"num_bits": 8, "type": "float", "block_structure": W8A8["block"]}


@pytest.mark.parametrize(
    "settings",
    [{}, LIKE_A_GPU, LIKE_A_GPU | {"graph_sizes": (1, 16, 32, 48)}],
    ids=["eager", "padded", "rounded graph"],
)
@pytest.mark.parametrize("length", [33, 40, 48, 70, 130])
def test_a_cached_prompt_gets_the_same_answer(tiny, settings, length):
    engine, prompt = load(tiny.folder, settings, quantize="fp8"), random_prompt(length, length)
    first, again = (answer(engine, prompt, 12) for _ in range(2))
    assert again.prefill.cached_tokens == (length - 1) // 16 * 16
    assert_same(again, first)


def test_a_chunked_prompt_gets_the_same_answer(tiny):
    whole, chunked = (
        answer(load(tiny.folder, quantize="fp8", max_batch_prefill_tokens=rows), range(41), 12)
        for rows in (64, 20)
    )
    assert_same(chunked, whole)


def round_prompt_activations(model, length):
    def rounded(_, inputs):
        x = inputs[0].clone()
        scales = x.abs().amax(-1, keepdim=True) / 448
        x[:, :length] = ((x / scales).to(torch.float8_e4m3fn).float() * scales)[:, :length]
        return x

    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(rounded)


def compressed_tensors(**group):
    groups = {"group_0": {"targets": ["Linear"], "weights": BLOCKS} | group}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


@pytest.mark.parametrize(
    ("declared", "rounds"),
    [
        ({"quant_method": "fp8", "weight_block_size": W8A8["block"]}, True),
        (compressed_tensors(input_activations={"num_bits": 8, "type": "float"}), True),
        (compressed_tensors(input_activations=None), False),
        (
            {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "weight_block_size": "32x128"},
            False,
        ),
    ],
)
def test_block_fp8_rounds_a_prompt_only_if_its_maker_meant_that(tmp_path, declared, rounds):
    reference = save_block_fp8(tmp_path, "llama", initializer_range=0.05, **W8A8)
    edit_config(tmp_path, quantization_config=declared)
    engine, prompts = load(tmp_path, {"has_fp8": True}), [random_prompt(2, n) for n in range(9)]
    answers = [(prompt, answer(engine, prompt, 4)) for prompt in prompts]

    def error():
        """The median, since a last bit can change how a value is rounded."""
        return torch.stack([greedy_errors(reference, *one)[0].max() for one in answers]).median()

    unrounded = error()
    round_prompt_activations(reference, 2)
    right, wrong = (error(), unrounded) if rounds else (unrounded, error())
    assert right < 2e-5 and wrong > 2e-3


@pytest.mark.parametrize("saved", ["in blocks", "by channel", "in 16 bits"])
def test_weight_only_never_rounds_activations_and_speculates_beside_prefill(tmp_path, saved):
    shape = W8A8 if saved == "in blocks" else W8A8 | {"block": (1, 512)}
    reference = save_block_fp8(tmp_path, "llama", **shape)
    if saved == "by channel":
        edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
    elif saved == "in 16 bits":
        save_random(tmp_path, "llama", hidden_size=288, intermediate_size=400)
    settings = LIKE_A_GPU | {"has_fp8": True}
    engine = load(
        tmp_path, settings, quantize="fp8-weight-only", speculate=2, max_batch_prefill_tokens=160
    )
    assert engine.worker.model.blocks[0].mixer.qkv.weight.values.dtype == torch.float8_e4m3fn
    requests = [Request(1, random_prompt(9), 3), Request(2, random_prompt(140, 1), 2)]
    answers = answer_all(engine, requests, arrivals_per_step=1)
    assert engine.stats.prefill_steps == 2 and answers[0].drafted == 4
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(reference, request, answered)


def test_formats_that_round_from_different_sizes_do_so_in_the_same_steps(tmp_path):
    save_block_fp8(tmp_path, "llama", ignored=("o_proj.weight",), **W8A8)
    eager, padded = (
        answer(load(tmp_path, settings, quantize="fp8"), random_prompt(9), 4)
        for settings in ({}, LIKE_A_GPU | {"graph_sizes": (1, 48)})
    )
    assert_same(padded, eager)


def test_a_short_prompt_takes_a_small_graph_that_rounds(tmp_path, monkeypatch):
    save_block_fp8(tmp_path, "llama", **W8A8)
    engine = load(tmp_path, LIKE_A_GPU | {"has_fp8": True, "graph_sizes": (1, 16, 32, 64, 160)})
    model, steps = engine.worker.model, []
    forward = model.forward

    def watched(batch, *others):
        steps.append((len(batch.tokens), batch.round_activations))
        return forward(batch, *others)

    monkeypatch.setattr(model, "forward", watched)
    answer(engine, random_prompt(9), 2)
    answer(engine, random_prompt(70, 1), 1)
    assert steps == [(32, True), (1, False), (160, True)]
