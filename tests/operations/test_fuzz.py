"""Fuzzes the parsers of requests and, since the backend repeats the prompt, those of answers."""

from pathlib import Path

from tests.operations.fuzz import fuzz

# It starts the prompt with the last message, so that is what the model "answers".
TEMPLATE = Path(__file__).parents[1] / "api/templates/scripted.jinja"


def test_mutated_requests_and_answers(start_server):
    flags = ["--backend", "synthetic", "--chat-template", TEMPLATE, "--max-total-tokens", 512]
    statuses = fuzz(start_server(*flags), cases=1000, tokens=60)
    print(statuses)
    assert min(statuses[200], statuses[400]) > statuses.total() / 10
