"""Runs requests through an engine, and checks answers against transformers."""

import random
from dataclasses import dataclass, field

import pytest
import torch

from tgi_trtllm._contract import Prefill, Request
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._options import BackendOptions

LIKE_A_GPU = {"overlap": True, "graph_sizes": (1, 2, 4, 8, 16, 24)}
"""Settings that make the CPU overlap its steps and pad its batches."""


def load(folder, settings=None, tokenizer_json="", eos_token_ids=(), **options):
    """With drafts it speculates in every step, since backing off depends on the clock."""
    options = BackendOptions(**{"device": "cpu"} | options)
    settings = {"draft_schedule": (True,)} | (settings or {})
    return Engine.load(folder, options, tokenizer_json, eos_token_ids, **settings)


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    prefill: Prefill | None = None
    end: str | None = None
    error: str = ""
    drafted: int = 0
    accepted: int = 0

    @property
    def ids(self):
        return [token.id for token in self.tokens]

    def take(self, update):
        assert self.end is None, "an update came after the last one"
        assert not (update.prefill and (self.prefill or self.tokens))
        self.prefill = self.prefill or update.prefill
        self.tokens += update.tokens
        self.end, self.error = update.end, update.error
        self.drafted += update.drafted
        self.accepted += update.accepted


def answer_all(engine, requests, arrivals_per_step=None):
    answers = {request.id: Answer() for request in requests}
    arriving = list(requests)
    while arriving or engine.busy:
        for _ in range(min(arrivals_per_step or len(arriving), len(arriving))):
            engine.add(arriving.pop(0))
        for update in engine.step().as_updates():
            answers[update.id].take(update)
    assert engine.stats.kv_tokens_used == 0
    return list(answers.values())


def answer(engine, prompt, max_new_tokens, **fields):
    return answer_all(engine, [Request(1, prompt, max_new_tokens, **fields)])[0]


def random_prompt(length, seed=0, vocab_size=200):
    return random.Random(seed).choices(range(vocab_size), k=length)


def crowd(count=14, longest=90, **fields):
    """Requests of many lengths, half of them with a common prefix."""
    rng, shared = random.Random(1), random_prompt(longest // 2, seed=99)
    return [
        Request(
            id,
            shared * (id % 2) + random_prompt(rng.randint(1, longest // 2), seed=id),
            rng.randint(1, 60),
            **fields,
        )
        for id in range(count)
    ]


def burst():
    """A sliding window frees its pages, so only many sequences together can fill its cache."""
    return [Request(id, random_prompt(9, id), 40) for id in range(300, 364)]


def reference_logits(model, tokens):
    """A row for each position."""
    with torch.no_grad():
        return model(torch.tensor([list(tokens)], device=model.device)).logits[0].float().cpu()


def greedy_errors(model, prompt, answer):
    """For each token: how far its log probability is from transformers', and how far that is
    below transformers' best."""
    rows = reference_logits(model, [*prompt, *answer.ids])[len(prompt) - 1 : -1].log_softmax(-1)
    expected = rows.gather(1, torch.tensor(answer.ids)[:, None])[:, 0]
    reported = torch.tensor([token.logprob for token in answer.tokens])
    return (reported - expected).abs(), rows.amax(dim=-1) - expected


def assert_same(actual, expected):
    assert actual.ids == expected.ids
    scores = [token.logprob for token in expected.tokens]
    assert [token.logprob for token in actual.tokens] == pytest.approx(scores, abs=2e-4)


def assert_greedy(model, request, answer, tolerance=2e-4):
    assert (len(answer.tokens), answer.end) == (request.max_new_tokens, "length")
    misreported, below_best = greedy_errors(model, request.prompt, answer)
    assert misreported.max() < tolerance, f"log probabilities are off by {misreported.tolist()}"
    assert below_best.max() < tolerance, f"tokens trail transformers' best by {below_best.tolist()}"
