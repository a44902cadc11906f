"""`--speculate` on the embedded engine changes no answer that a client sees."""

import pytest

from tests.api.routes import on_raw_routes
from tests.operations.clients import metrics
from tests.support.server import Server

COUNTING = "one two three four five " * 4 + "one"


@pytest.fixture(scope="module")
def speculating():
    with Server("--backend", "embedded", "--device", "cpu", "--speculate", 3) as server:
        yield server


@on_raw_routes
def test_an_answer_is_that_of_transformers(speculating, reference, route):
    expected = reference.greedy(COUNTING, 7)
    answer = route.ask(speculating, COUNTING, max_tokens=7)
    assert answer.text == reference.tokenizer.decode(expected.ids)
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    counts = metrics(speculating)
    assert 0 < counts["tgi_draft_accepted_tokens_total"] <= counts["tgi_draft_tokens_total"]


@on_raw_routes
def test_drafts_accepted_past_a_stop_string_appear_nowhere(server, speculating, route):
    before = metrics(speculating)
    plain, drafted = (
        route.ask(one, COUNTING, max_tokens=20, stop=[" three"]) for one in (server, speculating)
    )
    assert (drafted.text, drafted.finish_reason) == (plain.text, plain.finish_reason)
    assert drafted.generated_tokens == len(drafted.logprobs) == 2
    counted = {name: count - before.get(name, 0) for name, count in metrics(speculating).items()}
    assert counted["tgi_generated_tokens_total"] == 2
    # The first token comes from the prompt's step.
    assert counted["tgi_draft_accepted_tokens_total"] <= 1
