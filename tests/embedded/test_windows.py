"""Sliding windows give back the pages behind them, and every answer stays transformers' own."""

from math import prod

import numpy as np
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
from tgi_trtllm._embedded.kernels.batch import KvCache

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
    ("full", "sliding", "groups", "each"),
    [(32, 0, 1, 32), (0, 32, 1, 32), (12, 12, 2, 12), (8, 40, 6, 8), (10, 52, 7, 10)],
)
def test_layers_fall_into_groups_of_one_size(full, sliding, groups, each):
    layout = CacheLayout.of([Paged((2, 8, 64))] * full + [Paged((2, 8, 64), 128)] * sliding)
    assert (len(layout.windows), layout.token_values) == (groups, each * 2 * 8 * 64)


def gemma4(periods, full_heads, sliding_heads, window=1024, between=5):
    sliding = [Paged((2, sliding_heads, 256), window)] * between
    return [*sliding, Paged((2, full_heads, 512))] * periods


GEMMA_4 = {
    "26B-A4B": (gemma4(5, 2, 8), 24, 216),
    "26B-A4B and a draft": ([*gemma4(5, 2, 8), Paged((2, 8, 128))], 24, 216),
    "26B-A4B on 4 ranks": (gemma4(5, 1, 2), 10, 50),
    "31B": (gemma4(10, 4, 16), 80, 800),
    "E4B": (gemma4(4, 2, 2, 512), 16, 40),
    "E2B": (gemma4(3, 1, 1, 512, between=4), 6, 12),
}


@pytest.mark.parametrize(("specs", "full", "sliding"), GEMMA_4.values(), ids=GEMMA_4)
def test_heads_of_different_sizes_share_pages(specs, full, sliding):
    """The KiB that a token takes in 16 bits, in the full and in the sliding layers."""
    layout = CacheLayout.of(specs)
    groups = layout.windows.count(None), len(layout.windows) - layout.windows.count(None)
    assert [count * layout.token_values / 512 for count in groups] == [full, sliding]


@pytest.mark.parametrize(
    "specs",
    [
        *(specs for specs, _, _ in GEMMA_4.values()),
        [Paged((2, 3, 16)), Paged((2, 1, 16), 20), Paged((2, 2, 16), 20), Paged((2, 1, 16))],
        [Paged((1, 1, 48)), Paged((2, 2, 20))],
    ],
)
def test_no_two_layers_or_pages_share_a_value(specs):
    layout = CacheLayout.of(specs)
    groups, pages = len(layout.windows), 2 * len(layout.windows)
    cache = KvCache(layout, pages, (1, 2), torch.int32, torch.device("cpu"))
    cache.pool.zero_()
    taken = np.array([(page % groups, 0, page // groups, 1 + page) for page in range(pages)])
    *where, numbers = torch.tensor(cache.table_entries(taken)).T
    cache.block_tables[tuple(where)] = numbers.int()
    rows = cache.locate(torch.zeros(32, dtype=torch.int64), torch.arange(32))
    for spec, (entries, _, table) in zip(specs, cache.layers, strict=True):
        assert layout.windows[layout.tables[table].group] == spec.window
        entries[:, :, rows[table]] += 1
    assert cache.pool.count_nonzero() == 32 * sum(prod(spec.entry) for spec in specs)
    assert not cache.pool[:, 0].any()
