"""transformers' modules with our kernels in them. The yardstick is how far bfloat16 moves
transformers itself from its float32 answer."""

import copy

import pytest
import torch

from tests.embedded.driving import (
    answer_all,
    assert_greedy,
    burst,
    crowd,
    greedy_errors,
    load,
    random_prompt,
    reference_logits,
)
from tests.embedded.other_checkpoints import GROUPED_EXPERTS, OTHERS, save_other
from tests.gpu.compare import record_compiles
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.warm_up import warm_up

pytestmark = pytest.mark.gpu

SMALL = {"device": "cuda", "max_batch_total_tokens": 512, "max_batch_prefill_tokens": 32}
LONG_ROPE = {
    "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [9.0] * 8},
    "original_max_position_embeddings": 128,
}


@pytest.mark.parametrize(
    "family", ["gemma2", "phi", "mixtral", "deepseek_v3", *OTHERS.keys() & {"olmoe"}]
)
def test_a_crowd_agrees_with_transformers(tmp_path, monkeypatch, family):
    exact = save_other(tmp_path, family, initializer_range=0.08).cuda()
    rounded = copy.deepcopy(exact).bfloat16()
    engine = load(tmp_path, device="cuda", max_batch_total_tokens=768, max_batch_prefill_tokens=200)
    warm_up(engine)
    compiled = record_compiles(monkeypatch)
    growing = [Request(200 + id, random_prompt(9, id), 120) for id in range(8)]
    requests = [*growing, *crowd(12, longest=200), Request(100, random_prompt(500), 8), *burst()]
    answers = answer_all(engine, requests)
    assert compiled == []
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)

    ours, theirs = [], []
    for request, answered in zip(requests, answers, strict=True):
        assert len(answered.tokens) == request.max_new_tokens
        ours.append(greedy_errors(exact, request.prompt, answered)[0])
        tokens, first = [*request.prompt, *answered.ids], len(request.prompt) - 1
        wide, narrow = (reference_logits(m, tokens).log_softmax(-1) for m in (exact, rounded))
        theirs.append(
            (wide - narrow)[first:-1].gather(1, torch.tensor(answered.ids)[:, None]).abs()
        )
    assert torch.cat(ours).mean() < 2 * torch.cat(theirs).mean()


def replays_of_a_right_answer(folder, reference, monkeypatch):
    engine, requests, replays = load(folder, dtype="float32", **SMALL), crowd(5, longest=60), []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    answers = answer_all(engine, requests)
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(reference, request, answered, tolerance=2e-3)
    return len(replays)


@pytest.mark.parametrize(
    ("family", "settings"), [("phi3", LONG_ROPE), ("glm4_moe", GROUPED_EXPERTS)]
)
def test_steps_replay_as_graphs(tmp_path, monkeypatch, family, settings):
    reference = save_other(tmp_path, family, varied=True, initializer_range=0.08, **settings)
    assert replays_of_a_right_answer(tmp_path, reference, monkeypatch) > 0


def test_a_model_that_waits_for_the_device_runs_without_graphs(tmp_path, monkeypatch, caplog):
    reference = save_other(tmp_path, "phi3", initializer_range=0.08)
    layer = type(reference.model.layers[0])
    forward = layer.forward

    def waiting(self, states, *args, **keywords):
        # Only in small steps, so that some graphs have been recorded by then.
        if states.shape[1] < 8:
            states.sum().item()
        return forward(self, states, *args, **keywords)

    monkeypatch.setattr(layer, "forward", waiting)
    assert replays_of_a_right_answer(tmp_path, reference, monkeypatch) == 0
    assert "no CUDA graph can record" in caplog.text
