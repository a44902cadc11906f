"""Drafts change no answer."""

from functools import partial

from tests.conformance.client import at_once
from tests.conformance.setups import Mtp, NGrams, with_setups


@with_setups(NGrams, Mtp)
def test_greedy_answers_are_the_models_and_drafts_are_counted(backend, oracle):
    # They repeat themselves, so that n-grams have something to draft.
    prompts = [text * 4 for text in ("The ferry leaves at ", "def add(a, b): ", "1, 2, 3, ")]
    answers = at_once(*(partial(backend.generate, prompt, 16) for prompt in prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        oracle.assert_greedy(prompt, answer.ids)
    metrics = backend.idle()
    assert 0 <= metrics["draft_accepted_tokens_total"] <= metrics["draft_tokens_total"] > 0
