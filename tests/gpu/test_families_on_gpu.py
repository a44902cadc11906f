"""The families beyond Llama through the whole GPU path, against transformers."""

import pytest
import torch

from tests.embedded.block_fp8 import W8A8, save_block_fp8
from tests.embedded.checkpoints import BEYOND_LLAMA, save_random
from tests.embedded.driving import answer_all, assert_greedy, burst, crowd, greedy_errors, load
from tests.embedded.test_quantized_experts import save_mxfp4
from tests.gpu.compare import record_compiles
from tests.gpu.test_engine_on_gpu import CRAMPED, both_widths, drift, requests, run_crowded
from tgi_trtllm._embedded.warm_up import warm_up

pytestmark = pytest.mark.gpu

SETTINGS = {"initializer_range": 0.08, "max_position_embeddings": 2048}
WIDE_HEADS = {
    "deepseek-v3": {"kv_lora_rank": 512, "qk_rope_head_dim": 64},
    "gemma4-e": {"global_head_dim": 512},
}
"""The published sizes, which have a kernel of their own."""


@pytest.mark.parametrize("variant", BEYOND_LLAMA)
def test_float32_agrees_closely(tmp_path, variant):
    model = save_random(tmp_path, variant, **SETTINGS).cuda()
    engine = load(tmp_path, dtype="float32", speculate=3, **CRAMPED)
    for request, answered in run_crowded(engine, burst()):
        assert_greedy(model, request, answered, tolerance=2e-3)


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [(variant, {}) for variant in BEYOND_LLAMA]
    + [(variant, sizes) for variant, sizes in WIDE_HEADS.items() if variant in BEYOND_LLAMA],
)
def test_bfloat16_is_as_close_as_transformers_and_nothing_compiles_late(
    tmp_path, monkeypatch, variant, sizes
):
    model, narrow = both_widths(save_random(tmp_path, variant, **SETTINGS, **sizes))
    engine = load(tmp_path, **CRAMPED)
    warm_up(engine)
    compiled = record_compiles(monkeypatch)
    ours, theirs = [], []
    for request, answered in zip(asked := requests(), answer_all(engine, asked), strict=True):
        ours.append(greedy_errors(model, request.prompt, answered)[0])
        theirs.append(drift(model, narrow, request, answered))
    assert torch.cat(ours).mean() < 1.25 * torch.cat(theirs).mean()
    assert compiled == []


@pytest.mark.parametrize("save", [save_mxfp4, lambda folder: save_block_fp8(folder, "qwen3-moe")])
def test_quantized_weights_give_what_they_do_widened(tmp_path, save):
    model, asked = save(tmp_path).cuda(), crowd()
    answers = answer_all(load(tmp_path, dtype="float32", **CRAMPED), asked)
    errors = [
        greedy_errors(model, one.prompt, its)[0] for one, its in zip(asked, answers, strict=True)
    ]
    # FP8 weights meet activations in float16.
    assert torch.cat(errors).median() < 0.01


@pytest.mark.parametrize("quantize", [None, "fp8-weight-only"])
def test_block_fp8_that_declares_rounded_activations(tmp_path, monkeypatch, quantize):
    model = save_block_fp8(tmp_path, "llama", **W8A8, **SETTINGS | {"initializer_range": 0.03})
    engine, asked = load(tmp_path, quantize=quantize, **CRAMPED), requests()
    warm_up(engine)
    compiled, model = record_compiles(monkeypatch), model.cuda()
    answers = zip(asked, answer_all(engine, asked), strict=True)
    errors = [greedy_errors(model, one.prompt, its)[0] for one, its in answers]
    assert torch.cat(errors).mean() < 0.02  # The CPU's reference kernels give 0.009.
    assert compiled == []
