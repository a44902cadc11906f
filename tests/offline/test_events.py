"""The router's events reach Python as typed objects, which can cross to another process."""

import pickle
from contextlib import closing

import pytest

from tests.support.models import model_folder
from tgi_trtllm import Chunk, Result, SamplingParams
from tgi_trtllm._offline.events import Refused, Response, Streamed
from tgi_trtllm._offline.runner import LocalRunner, in_order
from tgi_trtllm._offline.tasks import Task, TaskMaker
from tgi_trtllm._options import RuntimeOptions

TWO_TOKENS = SamplingParams(max_tokens=2, ignore_eos=True)


@pytest.fixture(scope="module")
def runner():
    options = RuntimeOptions.of(str(model_folder()), backend="synthetic")
    with closing(LocalRunner(options)) as runner:
        yield runner


@pytest.mark.parametrize(
    ("task", "kinds"),
    [
        (TaskMaker("answer", TWO_TOKENS).prompt("a b"), [Result]),
        (TaskMaker("answer", TWO_TOKENS).chat([{"role": "user", "content": "a"}]), [Result]),
        (TaskMaker("stream", TWO_TOKENS).prompt("a b"), [Chunk, Chunk, Streamed]),
        (TaskMaker("answer", TWO_TOKENS).prompt(""), [Refused]),
        (Task("/v1/completions", "{}"), [Response]),
    ],
)
def test_each_kind_of_task_brings_its_own_events(runner, task, kinds):
    runner.submit([(7, task)])
    events = []
    while runner.running:
        events += [event for _, event in runner.collect()]
    assert [type(event) for event in events] == kinds
    assert pickle.loads(pickle.dumps(events)) == events


def test_a_refusal_keeps_its_place_among_the_outcomes(runner):
    task, refused = TaskMaker("answer", TWO_TOKENS).prompt("a b"), Refused("No.")
    outcomes = [pair for run in in_order(runner, enumerate([task, refused, task])) for pair in run]
    assert [label for label, _ in outcomes] == [0, 1, 2]
    assert outcomes[1][1] == refused
    assert len(outcomes[0][1].token_ids) == len(outcomes[2][1].token_ids) == 2
