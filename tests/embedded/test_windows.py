"""Sliding windows give back the pages behind them, and every answer stays transformers' own."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from tests.embedded.checkpoints import save_random
from tests.embedded.driving import (
    LIKE_A_GPU,
    answer,
    answer_all,
    assert_greedy,
    crowd,
    load,
    random_prompt,
    reference_logits,
)
from tgi_trtllm._contract import Request, Sampling
from tgi_trtllm._embedded.cache.specs import CacheLayout, Paged

both_loops = pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])


@pytest.fixture(scope="module", params=["mistral", "ministral"])
def windowed(request, tmp_path_factory):
    """All three layers slide, or two of them. The window is 20 tokens."""
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_random(folder, request.param)


@both_loops
def test_a_sequence_outgrows_the_cache(windowed, settings):
    folder, reference = windowed
    engine = load(folder, settings, max_batch_total_tokens=128, max_batch_prefill_tokens=100)
    # One full layer in three leaves (3 * 8 - 2 * 3) pages for it.
    all_slide = reference.config.model_type == "mistral"
    assert engine.limits.max_total_tokens == (1024 if all_slide else 288)
    request = Request(1, random_prompt(250), 38)
    assert_greedy(reference, request, answer_all(engine, [request])[0])


@both_loops
@pytest.mark.parametrize("speculate", [0, 3])
def test_a_crowd_with_chunks_preemption_and_reuse(windowed, settings, speculate):
    folder, reference = windowed
    options = {"max_batch_total_tokens": 160, "max_batch_prefill_tokens": 24, "max_batch_size": 8}
    engine, requests = load(folder, settings, speculate=speculate, **options), crowd()
    answers = answer_all(engine, requests, arrivals_per_step=2)
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(reference, request, answered)


def test_a_prefix_is_reused_from_its_last_window_alone(tmp_path):
    reference, prompt = save_random(tmp_path, "mistral"), random_prompt(200)
    engine = load(tmp_path, max_batch_total_tokens=80, max_batch_prefill_tokens=16)
    answer(engine, prompt, 1)
    requests = [Request(1, [*prompt, 5, 6], 4), Request(2, prompt[:100], 4)]
    answers = [answer_all(engine, [request])[0] for request in requests]
    assert [answered.prefill.cached_tokens for answered in answers] == [192, 0]
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(reference, request, answered)


@both_loops
def test_a_penalty_remembers_tokens_whose_pages_are_gone(tmp_path, settings):
    reference, prompt = save_random(tmp_path, "mistral"), random_prompt(150)
    engine = load(tmp_path, settings, max_batch_total_tokens=96, max_batch_prefill_tokens=16)
    penalize, tokens = RepetitionPenaltyLogitsProcessor(5.0), list(prompt)
    for _ in range(20):
        scores = penalize(torch.tensor([tokens]), reference_logits(reference, tokens)[-1:])
        tokens.append(int(scores.argmax()))
    assert answer(engine, prompt, 20, sampling=Sampling(repetition_penalty=5)).ids == tokens[150:]
    # The neighbour takes the slot that has held this prompt, so the hit must bring its own tokens.
    answer(engine, prompt, 1)
    requests = [Request(1, [1], 1), Request(2, prompt, 20, sampling=Sampling(repetition_penalty=5))]
    _, reusing = answer_all(engine, requests)
    assert (reusing.prefill.cached_tokens, reusing.ids) == (144, tokens[150:])


def test_ngrams_are_found_behind_the_window(tmp_path):
    """The answer is one token over and over, as only the start of the prompt foretells."""
    save_random(tmp_path, "mistral")
    engine = load(tmp_path, speculate=3, max_batch_total_tokens=64, max_batch_prefill_tokens=16)
    prompt = [9, 205, 205, 205, 205, *random_prompt(150), 9]
    answered = answer(engine, prompt, 5, logit_bias=[(205, 100.0)])
    assert (answered.ids, answered.drafted, answered.accepted) == ([205] * 5, 3, 3)


@pytest.mark.parametrize(
    ("full", "sliding", "groups", "buffers"),
    [(32, 0, 1, 32), (0, 32, 1, 32), (12, 12, 2, 12), (8, 40, 6, 8), (10, 52, 5, 13)],
)
def test_layers_fall_into_groups_of_one_size(full, sliding, groups, buffers):
    specs = [Paged((2, 8, 64))] * full + [Paged((2, 8, 64), 128)] * sliding
    layout = CacheLayout.of(specs)
    assert (len(layout.windows), len(layout.buffers)) == (groups, buffers)
    assert len(set(layout.layers)) == len(specs)
    assert [layout.windows[group] for group, _ in layout.layers] == [one.window for one in specs]
