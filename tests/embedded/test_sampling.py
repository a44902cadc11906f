"""Each sampling option against transformers' logits processors."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import generation

from tests.embedded.driving import (
    LIKE_A_GPU,
    answer,
    answer_all,
    crowd,
    load,
    random_prompt,
    reference_logits,
)
from tgi_trtllm._contract import Request, Sampling

PROMPT = random_prompt(12)
FILTERED = [
    Sampling(temperature=1.3),
    Sampling(temperature=0.7, top_k=5),
    Sampling(temperature=1.0, top_p=0.5),
    Sampling(temperature=2.0, top_k=12, top_p=0.6),
    Sampling(temperature=1.0, min_p=0.2),
    Sampling(temperature=0.9, top_k=30, typical_p=0.4, repetition_penalty=1.5),
]


def seeded(sampling, seed):
    return replace(sampling, seed=seed)


def expected_shares(model, tokens, sampling):
    steps = [
        generation.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        generation.TemperatureLogitsWarper(sampling.temperature),
        sampling.top_k and generation.TopKLogitsWarper(sampling.top_k),
        sampling.top_p < 1 and generation.TopPLogitsWarper(sampling.top_p),
        sampling.min_p and generation.MinPLogitsWarper(sampling.min_p),
        sampling.typical_p < 1 and generation.TypicalLogitsWarper(sampling.typical_p),
    ]
    scores = reference_logits(model, tokens)[-1:]
    for step in filter(None, steps):
        scores = step(torch.tensor([tokens]), scores)
    return scores[0].softmax(dim=-1)


def assert_drawn_from(counts, shares):
    """Pearson's test, with rare tokens pooled, at about five standard deviations."""
    observed = torch.tensor([counts[token] for token in range(len(shares))], dtype=torch.float32)
    assert observed[shares == 0].sum() == 0
    expected = shares * observed.sum()
    common = expected >= 5
    cells = [*zip(observed[common], expected[common], strict=True)]
    if expected[~common].sum() > 0:
        cells.append((observed[~common].sum(), expected[~common].sum()))
    statistic = sum((seen - wanted) ** 2 / wanted for seen, wanted in cells)
    assert statistic < len(cells) + 5 * (2 * len(cells)) ** 0.5


@pytest.mark.parametrize("sampling", FILTERED, ids=range(len(FILTERED)))
def test_tokens_follow_transformers_distribution(tiny, sampling):
    prompt = PROMPT[:3]
    requests = [Request(id, prompt, 1, sampling=seeded(sampling, id)) for id in range(600)]
    counts = Counter(answered.ids[0] for answered in answer_all(load(tiny.folder), requests))
    assert_drawn_from(counts, expected_shares(tiny.reference, prompt, sampling))


def test_speculated_tokens_follow_it_too(tiny):
    """The second token is the first that is checked against a draft."""
    sampling = Sampling(temperature=1.0, top_k=6)
    first = int(reference_logits(tiny.reference, PROMPT[:3])[-1].argmax())
    likely = int(reference_logits(tiny.reference, [*PROMPT[:3], first])[-1].argmax())
    prompt = [first, likely, *PROMPT[:3]]
    requests = [Request(id, prompt, 2, sampling=seeded(sampling, id)) for id in range(900)]
    answers = answer_all(load(tiny.folder, speculate=2), requests)
    [(commonest, _)] = Counter(answered.ids[0] for answered in answers).most_common(1)
    counts = Counter(answered.ids[1] for answered in answers if answered.ids[0] == commonest)
    assert all(answered.drafted for answered in answers)
    assert_drawn_from(counts, expected_shares(tiny.reference, [*prompt, commonest], sampling))


def test_a_seed_gives_the_same_tokens_in_any_company(tiny):
    requests = [
        Request(one.id, one.prompt, 30, sampling=seeded(FILTERED[one.id % len(FILTERED)], one.id))
        for one in crowd(8)
    ]
    engine = load(tiny.folder, LIKE_A_GPU, max_batch_total_tokens=160, max_batch_prefill_tokens=24)
    together = answer_all(engine, requests)
    assert engine.stats.preemptions > 0
    alone = load(tiny.folder)
    for request, answered in zip(requests, together, strict=True):
        assert answer_all(alone, [request])[0].ids == answered.ids


def test_log_probabilities_ignore_the_options(tiny):
    sampling = Sampling(temperature=0.3, top_p=0.2, repetition_penalty=2.0)
    answered = answer(load(tiny.folder), PROMPT, 6, sampling=sampling, logit_bias=[(5, 3.0)])
    rows = reference_logits(tiny.reference, PROMPT + answered.ids).log_softmax(dim=-1)
    for token, row in zip(answered.tokens, rows[len(PROMPT) - 1 :], strict=False):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=2e-4)


@pytest.mark.parametrize("settings", [{}, LIKE_A_GPU], ids=["in-turn", "overlapped"])
def test_repetition_penalty_and_minimum_length_as_in_generate(tiny, settings):
    engine = load(tiny.folder, settings)
    stop = answer(engine, PROMPT, 1).ids[0]
    options = {"max_new_tokens": 25, "min_new_tokens": 4}
    expected = tiny.reference.generate(
        torch.tensor([PROMPT]),
        do_sample=False,
        repetition_penalty=1.4,
        eos_token_id=stop,
        **options,
    )
    sampling = Sampling(repetition_penalty=1.4)
    answered = answer(engine, PROMPT, sampling=sampling, stop_token_ids=[stop], **options)
    assert answered.ids == expected[0, len(PROMPT) :].tolist()


def test_the_stop_token_comes_as_soon_as_the_minimum_allows(tiny):
    answered = answer(
        load(tiny.folder), PROMPT, 9, min_new_tokens=3, stop_token_ids=[7], logit_bias=[(7, 100.0)]
    )
    assert (answered.ids.index(7), answered.end) == (3, "stop_token")


def test_openai_penalties_count_generated_tokens_only(tiny):
    bias = dict.fromkeys(PROMPT[:3], 9.0)
    sampling = Sampling(frequency_penalty=0.4, presence_penalty=1.1)
    engine = load(tiny.folder, LIKE_A_GPU)
    answered = answer(engine, PROMPT, 30, sampling=sampling, logit_bias=list(bias.items()))
    rows = reference_logits(tiny.reference, PROMPT + answered.ids)[len(PROMPT) - 1 : -1]
    for position, scores in enumerate(rows):
        for token, amount in bias.items():
            scores[token] += amount
        for token, count in Counter(answered.ids[:position]).items():
            scores[token] -= 0.4 * count + 1.1
        assert answered.ids[position] == scores.argmax()


@pytest.mark.parametrize("options", [{}, {"speculate": 2}], ids=["plain", "speculating"])
def test_bad_words_and_allowed_tokens_as_in_generate(tiny, options):
    """Few allowed tokens make an answer repeat itself, so that words recur and drafts are made."""
    allowed = [3, 5, 8, 13]

    def expected(words):
        only = {"prefix_allowed_tokens_fn": lambda _row, _ids: allowed}
        ids = tiny.reference.generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=24,
            eos_token_id=0,
            bad_words_ids=words or None,
            **only,
        )
        return ids[0, len(prompt) :].tolist()

    prompt = [*PROMPT, 21]
    free = expected([])
    bans = [[], [free[:1]], [free[:2]], [free[4:7], free[10:12]]]
    requests = [
        Request(id, prompt, 24, allowed_token_ids=allowed, bad_words=words)
        for id, words in enumerate(bans)
    ]
    # Unlike in transformers, a word that starts in the prompt does not count.
    requests += [replace(requests[0], id=8, bad_words=[[21, free[0]]]), Request(9, prompt, 24)]
    engine = load(tiny.folder, LIKE_A_GPU, **options)
    *answers, from_prompt, plain = (one.ids for one in answer_all(engine, requests))
    assert answers == [expected(words) for words in bans]
    assert free not in answers[1:]
    assert from_prompt == free
    assert plain == answer(engine, prompt, 24).ids != free


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=1e-38),
        Sampling(temperature=3e38, top_p=1e-30),
        Sampling(temperature=1.0, top_k=2**32 - 1, min_p=1.0, seed=2**64 - 1),
    ],
)
def test_extremes_that_leave_one_choice_are_greedy(tiny, sampling):
    engine = load(tiny.folder)
    assert answer(engine, PROMPT, 5, sampling=sampling).ids == answer(engine, PROMPT, 5).ids
