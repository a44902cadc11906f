"""Each sampling option does what it does in transformers or, for two penalties, at OpenAI."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.conformance.client import at_once

BOAT = "Invent a name for a boat:"
TICKS = "tick tock tick tock tick tock tick"
# A sampled request otherwise takes the model's own defaults.
UNFILTERED = {"do_sample": True, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}


def sample(backend, count=4, **parameters):
    return backend.generate(BOAT, count, **{**UNFILTERED, "temperature": 2.0, **parameters})


def test_a_temperature_alone_samples_and_each_request_gets_a_fresh_seed(backend):
    answers = at_once(*[partial(sample, backend, 3)] * 4)
    assert len({tuple(answer.ids) for answer in answers}) > 1
    assert len({answer.details["seed"] for answer in answers}) == 4


def test_a_seed_repeats_its_answer(backend):
    body = {"inputs": BOAT, "parameters": {"do_sample": True, "seed": 1}}
    if backend.honours("seed", "/generate", "seed", **body):
        first, again, other = (sample(backend, 3, seed=seed).ids for seed in (2**63, 2**63, 1))
        assert first == again != other


def test_requests_in_one_batch_each_follow_their_own_options(backend, oracle):
    top_k, top_p, penalised, plain = at_once(
        partial(sample, backend, 6, top_k=3),
        partial(sample, backend, 6, top_p=0.05),
        partial(backend.generate, TICKS, 6, repetition_penalty=3.0),
        partial(backend.generate, TICKS, 6),
    )
    assert all(len(likelier) < 3 for likelier in oracle.likelier_mass(BOAT, top_k.ids, 2))
    assert all(likelier.sum() < 0.06 for likelier in oracle.likelier_mass(BOAT, top_p.ids, 2))
    assert all(map(math.isfinite, top_k.logprobs + top_p.logprobs))
    oracle.assert_greedy(TICKS, penalised.ids, repetition=3.0)
    oracle.assert_greedy(TICKS, plain.ids)
    assert penalised.ids != plain.ids


def test_frequency_and_presence_penalties_count_the_answer_and_not_the_prompt(backend, oracle):
    def penalised(by, **parameters):
        return backend.generate(TICKS, 9, frequency_penalty=by, presence_penalty=by, **parameters)

    # Hot but with one candidate: greedy choices, unless the temperature magnifies the penalties.
    hot = {**UNFILTERED, "temperature": 100.0, "top_p": 1e-7}
    strong, slight = at_once(partial(penalised, 2.0), partial(penalised, 0.1, **hot))
    oracle.assert_greedy(TICKS, strong.ids, frequency=2.0, presence=2.0)
    oracle.assert_greedy(TICKS, slight.ids, frequency=0.1, presence=0.1)
    assert strong.ids != slight.ids


def test_penalties_stay_a_requests_own_as_others_come_and_go(backend, oracle):
    def penalised(prompt, count):
        return backend.generate(prompt, count, repetition_penalty=2.0, presence_penalty=1.0).ids

    with ThreadPoolExecutor(1) as pool:
        backend.idle()
        long = pool.submit(penalised, TICKS, 12)
        backend.metrics_when(lambda now: now["batch_current_size"] or long.done())
        others = [penalised(BOAT, 3) for _ in range(2)]
    for prompt, ids in [(TICKS, long.result()), *((BOAT, ids) for ids in others)]:
        oracle.assert_greedy(prompt, ids, repetition=2.0, presence=1.0)


def test_min_p_is_applied_or_refused(backend, oracle):
    body = {"inputs": BOAT, "parameters": {"do_sample": True, "min_p": 0.5}}
    if backend.honours("min_p", "/generate", "min_p", **body):
        ids = sample(backend, min_p=0.5).ids
        for row, token in zip(oracle.logits(BOAT, ids) / 2, ids, strict=True):
            assert row[token] - row.max() >= math.log(0.5) - oracle.tolerance


def test_typical_p_is_applied_or_refused(backend, oracle):
    body = {"inputs": BOAT, "parameters": {"do_sample": True, "typical_p": 0.2}}
    if backend.honours("typical_p", "/generate", "typical_p", **body):
        ids = sample(backend, temperature=1.0, typical_p=0.2).ids
        for row, token in zip(oracle.logits(BOAT, ids).log_softmax(-1), ids, strict=True):
            surprise = (row - (row.exp() * row).sum()).abs()
            assert row.exp()[surprise < surprise[token] - 2 * oracle.tolerance].sum() < 0.2


def test_a_top_k_that_would_be_cut_is_refused(backend):
    most = backend.can["max_top_k"]
    parameters = {"top_k": (most or 5000) + 1, "max_new_tokens": 1}
    response = backend.http.post("/generate", json={"inputs": BOAT, "parameters": parameters})
    assert (response.status_code, "top_k" in response.text) == (
        (422, True) if most else (200, False)
    )


def test_a_bias_forces_a_token_or_forbids_it(backend, oracle):
    likeliest, forced = backend.generate(TICKS, 1).ids[0], oracle.encode(" ferry")[-1]
    texts = [
        backend.complete(TICKS, 1, logit_bias=bias)["choices"][0]["text"].strip()
        for bias in ({forced: 100}, {likeliest: -100})
    ]
    assert texts[0] == oracle.tokenizer.decode(forced).strip()
    assert texts[1] != oracle.tokenizer.decode(likeliest).strip()


def test_bad_words_and_allowed_tokens_are_applied_or_refused(backend, oracle):
    def text(count, **options):
        return backend.complete(TICKS, count, **options)["choices"][0]["text"]

    if backend.honours("bad_words", "/v1/completions", "bad_words", prompt=TICKS, bad_words=["a"]):
        word = text(3).strip()
        assert word not in text(3, bad_words=[word])
    allowed = {"allowed_token_ids": oracle.encode(" ferry")[-1:]}
    if backend.honours("allowed_token_ids", "/v1/completions", *allowed, prompt=TICKS, **allowed):
        assert text(1, **allowed) == oracle.tokenizer.decode(*allowed.values())
