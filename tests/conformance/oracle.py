"""Judges answers by transformers' distributions, token by token.

Each token is judged given the server's own earlier ones, so a near-tie that falls the other way on
a GPU is no failure, and a wrong token still is.
"""

from collections import Counter
from functools import cache

import pytest


class Oracle:
    def __init__(self, model, tokenizer, tolerance):
        self.model, self.tokenizer, self.tolerance = model, tokenizer, tolerance
        self._logits = cache(lambda ids, start: self._run(model, ids)[start:].clone())

    @staticmethod
    def load(folder, tolerance):
        from tests.support.reference import Reference

        reference = Reference(folder)
        return Oracle(reference.model, reference.tokenizer, tolerance)

    def adapted(self, factors):
        from tests.embedded.adapters import merged

        return Oracle(merged(self.model, factors), self.tokenizer, self.tolerance)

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


class ImageOracle:
    def __init__(self, folder, processor, tolerance):
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.processor = processor or AutoProcessor.from_pretrained(folder)
        self.tolerance = tolerance

    def assert_answer(self, messages, answer):
        """`answer` is a greedy chat completion, with its token ids and log probabilities."""
        import torch

        from tests.images.checkpoints import inputs_of

        inputs, [choice] = inputs_of(self.processor, messages), answer["choices"]
        prompt, ids = inputs["input_ids"][0].tolist(), choice["token_ids"]
        assert answer["prompt_token_ids"] == prompt
        output = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=len(ids),
            prefix_allowed_tokens_fn=lambda _, so_far: [ids[len(so_far) - len(prompt)]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        rows = torch.cat(output.logits).log_softmax(-1)
        own = rows[range(len(ids)), ids]
        assert (rows.amax(-1) - own).max() <= self.tolerance
        given = [token["logprob"] for token in choice["logprobs"]["content"]]
        assert given == pytest.approx(own[: len(given)].tolist(), abs=self.tolerance)
        assert len(given) >= len(ids) - 1  # A chat may leave out the EOS token's.
