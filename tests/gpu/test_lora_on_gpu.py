"""Adapters through the whole GPU path, graphs and swapping included."""

from dataclasses import replace

import pytest
import torch

from tests.embedded.adapters import linear_shapes, merged, save_adapter
from tests.embedded.checkpoints import save_random
from tests.embedded.driving import Answer, answer, answer_all, assert_greedy, greedy_errors
from tests.embedded.test_adapters import with_adapters
from tests.gpu.compare import record_compiles
from tests.gpu.test_engine_on_gpu import CRAMPED, FP8, SMALL, both_widths, drift, requests
from tests.gpu.test_families_on_gpu import SETTINGS
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.warm_up import warm_up

pytestmark = pytest.mark.gpu


def three_adapters(folder, model):
    """Their folders, and by id the model that each amounts to."""
    folders, shapes = [folder / name for name in "abc"], linear_shapes(model)
    ranked = enumerate(zip(folders, (4, 20, 8), strict=True))
    factors = [save_adapter(path, shapes, rank, seed, std=0.04) for seed, (path, rank) in ranked]
    return folders, [model, *(merged(model, one) for one in factors)]


def run_mixed(engine):
    asked = [replace(one, adapter=one.id % 4) for one in requests()]
    alone = Request(1, list(range(70)), 30, adapter=2)
    answers = answer_all(engine, asked) + answer_all(engine, [alone])
    return zip([*asked, alone], answers, strict=True)


@pytest.mark.parametrize("variant", ["llama", "deepseek-v3", "gemma3"])
def test_float32_agrees_with_the_merged_models(tmp_path, variant):
    folders, models = three_adapters(tmp_path, save_random(tmp_path, variant, **SETTINGS).cuda())
    engine = with_adapters(tmp_path, folders, dtype="float32", speculate=3, **CRAMPED)
    for request, answered in run_mixed(engine):
        assert_greedy(models[request.adapter], request, answered, tolerance=2e-3)


@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_bfloat16_is_near_transformers_and_nothing_compiles_late(
    tmp_path, monkeypatch, cuda_graphs
):
    folders, models = three_adapters(tmp_path, save_random(tmp_path, "llama", **SMALL).cuda())
    engine = with_adapters(tmp_path, folders, cuda_graphs=cuda_graphs, **CRAMPED)
    warm_up(engine)
    compiled = record_compiles(monkeypatch)
    ours, theirs, widths = [], [], list(map(both_widths, models))
    for request, answered in run_mixed(engine):
        wide, narrow = widths[request.adapter]
        ours.append(greedy_errors(wide, request.prompt, answered)[0])
        theirs.append(drift(wide, narrow, request, answered))
    # The merged weights are rounded once, and ours as a base and two factors.
    assert torch.cat(ours).mean() < 2 * torch.cat(theirs).mean()
    assert compiled == []


def test_over_fp8_each_answer_is_nearest_its_own_adapter(tmp_path):
    folders, models = three_adapters(tmp_path, save_random(tmp_path, "llama", **SMALL).cuda())
    errors = torch.zeros(len(models), len(models))
    for request, answered in run_mixed(with_adapters(tmp_path, folders, **CRAMPED, **FP8)):
        for id, model in enumerate(models):
            errors[request.adapter, id] += greedy_errors(model, request.prompt, answered)[0].sum()
    assert errors.argmin(dim=1).tolist() == [0, 1, 2, 3], errors


def test_experts_the_embedding_and_the_head_agree_with_the_cpu(tmp_path):
    save_random(tmp_path, "qwen3-moe", **SETTINGS)
    shapes = {"model.layers.0.mlp.gate": (6, 96)}
    shapes |= {"model.embed_tokens": (96, 211), "lm_head": (211, 96)}
    for expert in range(6):
        name = f"model.layers.0.mlp.experts.{expert}"
        shapes |= {f"{name}.gate_proj": (32, 96), f"{name}.up_proj": (32, 96)}
        shapes[f"{name}.down_proj"] = 96, 32
    folders = [tmp_path / name for name in "abc"]
    for seed, some in enumerate([shapes, shapes, {"model.layers.2.mlp.gate": (6, 96)}]):
        save_adapter(folders[seed], some, seed=seed, std=0.1)
    cpu = with_adapters(tmp_path, folders)
    for request, actual in run_mixed(with_adapters(tmp_path, folders, dtype="float32", **CRAMPED)):
        tokens = [*request.prompt, *actual.ids]
        scored = answer(cpu, tokens, 1, adapter=request.adapter, prompt_logprobs=True)
        expected = Answer(scored.prefill.logprobs[-len(actual.ids) :])
        scores = [[token.logprob for token in one.tokens] for one in (actual, expected)]
        assert scores[0] == pytest.approx(scores[1], abs=2e-3)
