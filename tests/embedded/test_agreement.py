"""The engine's greedy tokens and log probabilities against transformers'."""

import pytest
import torch

from tests.embedded.checkpoints import VARIANTS, save_random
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
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.models.decoder import Decoder
from tgi_trtllm._embedded.models.registry import native_spec

CRAMPED = {"max_batch_total_tokens": 256, "max_batch_prefill_tokens": 24, "max_batch_size": 8}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_architecture(variant, tmp_path):
    reference = save_random(tmp_path, variant)
    request = Request(1, random_prompt(100), 12)
    native_spec(reference.config.to_dict())  # If it is not native, this says why.
    engine = load(tmp_path, max_batch_prefill_tokens=40)
    assert isinstance(engine.worker.model, Decoder)
    assert_greedy(reference, request, answer_all(engine, [request])[0])


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])
def test_a_crowd_with_chunks_preemption_and_reuse(tiny, settings):
    engine, requests = load(tiny.folder, settings, **CRAMPED), crowd()
    answers = answer_all(engine, requests, arrivals_per_step=2)
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(tiny.reference, request, answered)


def test_real_weights_in_a_crowd(default_model, reference):
    story = reference.tokenizer.encode(
        "The lighthouse keeper rowed out every Sunday to fetch bread, lamp oil and the letters "
        "that his sister wrote from the city, and every Sunday he"
    )
    requests = [Request(id, story[: len(story) - 3 * id], 24) for id in range(4)]
    engine = load(
        default_model, LIKE_A_GPU, max_batch_total_tokens=112, max_batch_prefill_tokens=16
    )
    answers = answer_all(engine, requests)
    assert engine.stats.preemptions > 0
    assert any(answered.prefill.cached_tokens for answered in answers)
    for request, answered in zip(requests, answers, strict=True):
        assert_greedy(reference.model, request, answered, tolerance=1e-3)


@pytest.mark.parametrize("kv_cache_dtype", [None, "fp8"])
def test_prefix_reuse_changes_nothing(tiny, kv_cache_dtype):
    engine, prompt = load(tiny.folder, kv_cache_dtype=kv_cache_dtype), random_prompt(300)
    fresh = answer(engine, prompt, 8, reuse_prefix=False)
    answers = answer_all(engine, [Request(id, prompt, 8) for id in range(100)])
    assert [answered.prefill.cached_tokens for answered in answers] == [0] + [288] * 99
    assert all(answered.ids == fresh.ids for answered in answers)


def test_the_next_turn_reuses_the_answer_too(tiny):
    engine, prompt = load(tiny.folder), random_prompt(20)
    turn = Request(2, prompt + answer(engine, prompt, 40).ids + [5, 6], 4)
    [answered] = answer_all(engine, [turn])
    assert answered.prefill.cached_tokens == 48
    assert_greedy(tiny.reference, turn, answered)


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])
def test_prompt_scores_and_alternatives(tiny, settings):
    requests = crowd(8, prompt_logprobs=True, top_n=3)
    answers = answer_all(load(tiny.folder, settings, **CRAMPED), requests)
    for request, answered in zip(requests, answers, strict=True):
        scored = answered.prefill.logprobs + answered.tokens
        tokens = request.prompt + answered.ids
        rows = reference_logits(tiny.reference, tokens)[:-1].log_softmax(-1)
        assert [token.id for token in scored] == tokens[1:]
        for token, row in zip(scored, rows, strict=True):
            assert token.logprob == pytest.approx(row[token.id].item(), abs=2e-4)
            assert [value for _, value in token.top] == pytest.approx(row.topk(3).values, abs=2e-4)
            assert all(row[id].item() == pytest.approx(value, abs=2e-4) for id, value in token.top)
        # Evaluation harnesses test a token for greediness by exact equality.
        assert all(token.logprob == token.top[0][1] for token in answered.tokens)


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])
def test_a_sequence_can_fill_the_whole_cache(tiny, settings):
    engine = load(tiny.folder, settings, max_batch_total_tokens=64)
    assert engine.limits.max_total_tokens == 64
    requests = [Request(1, random_prompt(10), 54), Request(2, random_prompt(63, seed=2), 1)]
    for request, answered in zip(requests, answer_all(engine, requests), strict=True):
        assert_greedy(tiny.reference, request, answered)


def test_states_are_captured_whatever_is_cached(tiny):
    engine = load(tiny.folder, {"aux_layers": (0, 2)}, max_batch_prefill_tokens=24)
    prompt, chunks = random_prompt(60), []
    answer(engine, prompt, 1)
    engine.add(Request(2, prompt, 1), capture=chunks.append)
    while engine.busy:
        engine.step()
    expected = tiny.reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    expected = torch.stack([expected[0][0], expected[2][0]], dim=1)
    torch.testing.assert_close(torch.cat(chunks), expected, atol=2e-4, rtol=1e-4)


def test_broken_weights_fail_the_request_not_the_engine(tmp_path):
    model = save_random(tmp_path, "llama")
    model.model.embed_tokens.weight[7] = torch.nan
    model.save_pretrained(tmp_path)
    requests = [Request(1, [3, 7], 4), Request(2, [3, 4], 4)]
    broken, healthy = answer_all(load(tmp_path), requests)
    assert (broken.end, broken.tokens) == ("failed", [])
    assert "not finite" in broken.error
    assert_greedy(model, requests[1], healthy)
