"""Judges answers by transformers' distributions, token by token.

Each token is judged given the server's own earlier ones, so a near-tie that falls the other way on
a GPU is no failure, and a wrong token still is.
"""

from collections import Counter
from functools import cache

import pytest


class Oracle:
    def __init__(self, reference, tolerance):
        self.tokenizer = reference.tokenizer
        self.tolerance = tolerance
        self._logits = cache(lambda ids, start: self._run(reference.model, ids)[start:].clone())

    @staticmethod
    def _run(model, ids):
        import torch

        with torch.no_grad():
            return model(torch.tensor([ids])).logits[0]

    def encode(self, prompt):
        return self.tokenizer(prompt).input_ids

    def logits(self, prompt, ids):
        """Row i is what the model says before `ids[i]` is drawn."""
        start = self.encode(prompt)
        return self._logits((*start, *ids[:-1]), len(start) - 1).clone()

    def assert_greedy(self, prompt, ids, repetition=1.0, frequency=0.0, presence=0.0):
        for position, row in enumerate(self.logits(prompt, ids)):
            for token in {*self.encode(prompt), *ids[:position]}:
                row[token] *= repetition if row[token] < 0 else 1 / repetition
            for token, count in Counter(ids[:position]).items():
                row[token] -= presence + frequency * count
            assert row[ids[position]] >= row.max() - self.tolerance, f"token {position} of {ids}"

    def assert_logprobs(self, prompt, ids, logprobs):
        rows = self.logits(prompt, ids).log_softmax(-1)
        expected = [row[token].item() for row, token in zip(rows, ids, strict=True)]
        assert logprobs == pytest.approx(expected, abs=self.tolerance)

    def likelier_mass(self, prompt, ids, temperature):
        """For each token, the probabilities of the tokens that are clearly likelier than it."""
        rows = self.logits(prompt, ids)
        return [
            (row / temperature).softmax(-1)[row > row[token] + self.tolerance]
            for row, token in zip(rows, ids, strict=True)
        ]
