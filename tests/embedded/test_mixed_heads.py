"""Gemma 4's two sizes of heads share the cache's pages, several layers to a page."""

import pytest

from tests.embedded.checkpoints import save_random
from tests.embedded.driving import LIKE_A_GPU, answer_all, assert_greedy, load, random_prompt
from tgi_trtllm._contract import Request

SHAPE = {
    "num_hidden_layers": 18,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_kv_shared_layers": 0,
    "initializer_range": 0.05,
}
"""As in the 26B-A4B, a sliding layer's entry is twice a full one's."""
OPTIONS = {
    "max_batch_total_tokens": 96,
    "max_batch_prefill_tokens": 24,
    "host_cache_gib": 0.01,
    "speculate": 2,
}


@pytest.fixture
def reference(tmp_path, monkeypatch):
    # Admission then expects no growth, so the cache runs out.
    monkeypatch.setattr("tgi_trtllm._embedded.scheduling.scheduler._MAX_HORIZON", 1)
    return save_random(tmp_path, "gemma4-e", **SHAPE)


def check_a_crowd(engine, reference):
    requests = [Request(id, random_prompt(34) + random_prompt(1 + id, id), 14) for id in range(4)]
    answers = answer_all(engine, requests, arrivals_per_step=1)
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(reference, request, answered, 1e-3)


def test_a_crowd_with_preemption_reuse_and_drafts(tmp_path, reference):
    check_a_crowd(load(tmp_path, LIKE_A_GPU, **OPTIONS), reference)


@pytest.mark.slow
def test_ranks_with_unequal_shares_form_the_same_groups(three_ranks, tmp_path, reference):
    with three_ranks(tmp_path, LIKE_A_GPU, **OPTIONS) as engine:
        check_a_crowd(engine, reference)
