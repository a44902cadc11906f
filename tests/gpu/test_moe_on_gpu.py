"""Mixtures of experts through the whole GPU path, against transformers on the same weights."""

import pytest
import torch

from tests.embedded.block_fp8 import save_block_fp8
from tests.embedded.checkpoints import save_random
from tests.embedded.driving import (
    answer,
    answer_all,
    assert_greedy,
    crowd,
    greedy_errors,
    load,
    random_prompt,
)
from tests.gpu.compare import record_compiles
from tests.gpu.test_engine_on_gpu import CRAMPED, SMALL, both_widths, drift, requests, run_crowded
from tgi_trtllm._embedded.warm_up import warm_up

pytestmark = pytest.mark.gpu

SHAPES = {
    "mixtral": SMALL,
    "qwen3-moe": SMALL | {"num_experts": 60, "moe_intermediate_size": 104},
}


@pytest.mark.parametrize(("variant", "speculate"), [("mixtral", 0), ("qwen3-moe", 3)])
def test_float32_agrees_closely(tmp_path, variant, speculate):
    model = save_random(tmp_path, variant, **SHAPES[variant]).cuda()
    engine = load(tmp_path, dtype="float32", speculate=speculate, **CRAMPED)
    assert engine.worker.capacity.model_implementation == "native"
    for request, answered in run_crowded(engine):
        assert_greedy(model, request, answered, tolerance=1e-3)


@pytest.mark.parametrize(("variant", "speculate"), [("mixtral", 3), ("qwen3-moe", 0)])
def test_bfloat16_is_as_close_to_float32_as_transformers_is(tmp_path, variant, speculate):
    """Rounding sends a few tokens to other experts, in transformers too."""
    model, narrow = both_widths(save_random(tmp_path, variant, **SHAPES[variant]))
    ours, theirs = [], []
    for request, answered in run_crowded(load(tmp_path, speculate=speculate, **CRAMPED)):
        ours.append(greedy_errors(model, request.prompt, answered)[0])
        theirs.append(drift(model, narrow, request, answered))
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    print(f"{variant}: mean error {ours.mean():.4f}, transformers' {theirs.mean():.4f}")
    assert ours.mean() < 1.25 * theirs.mean()
    assert ours.max() < 2 * theirs.max()


def test_experts_that_differ_in_format_and_a_quantized_embedding(tmp_path, monkeypatch):
    left_out = "experts.3.up_proj.weight", "experts.1.down_proj.weight"
    model = save_block_fp8(tmp_path, "qwen3-moe", left_out, also=("embed_tokens.weight",))
    engine = load(tmp_path, dtype="float32", **CRAMPED)
    warm_up(engine)
    assert engine.worker.model.embedding.table.values.itemsize == 1
    compiled = record_compiles(monkeypatch)
    requests = crowd(6)
    for request, answered in zip(requests, answer_all(engine, requests, 2), strict=True):
        assert_greedy(model, request, answered, tolerance=2e-3)
    assert compiled == []


@pytest.mark.parametrize(
    ("intermediate_size", "options"),
    [(112, {"speculate": 3}), (120, {"cuda_graphs": False, "max_batch_size": 4})],
)
def test_nothing_compiles_after_the_warm_up(tmp_path, monkeypatch, intermediate_size, options):
    import triton

    # A size that no other test has compiled.
    shape = SHAPES["qwen3-moe"] | {"moe_intermediate_size": intermediate_size}
    save_random(tmp_path, "qwen3-moe", **shape)
    engine = load(tmp_path, device="cuda", max_batch_total_tokens=100_000, **options)
    warm_up(engine)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    answer_all(engine, requests(), 1)
    answer_all(engine, crowd(100), 64)
    for length in (1, 2, 5, 20, 150, 300, 700, 1500):
        answer(engine, random_prompt(length, length), 3)
    assert compiled == []
