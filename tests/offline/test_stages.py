"""The Ray Data processor's stages, one after another, with no cluster."""

import asyncio
import json
import pickle

import pyarrow as pa
import pytest

from tgi_trtllm import UserError
from tgi_trtllm._batch import ray_stages
from tgi_trtllm._batch.rows import RowTasks
from tgi_trtllm._offline.events import Failed
from tgi_trtllm._options import RuntimeOptions


@pytest.fixture(scope="module")
def process(default_model):
    engine = ray_stages.EngineActor(RuntimeOptions.of(default_model, backend="synthetic"))

    async def answer(batch):
        return [row async for table in engine(batch) for row in table.to_pylist()]

    def process(rows, preprocess=None, postprocess=None, **options):
        prepared = [
            ray_stages.prepare(row, RowTasks({"max_tokens": 2}), preprocess) for row in rows
        ]
        answered = asyncio.run(answer(pa.Table.from_pylist(prepared)))
        return [ray_stages.finish(row, postprocess, **options) for row in answered]

    yield process
    engine._model.close()


def test_the_sampling_parameters_of_rays_own_example(process):
    params = {"temperature": 0.3, "max_tokens": 3, "detokenize": False}
    (row,) = process([{"prompt": "a", "sampling_params": params}])
    assert (row["generated_text"], row["__inference_error__"]) == ("aaa", "")


def test_a_job_can_stop_at_a_failed_row(process):
    rows = [{"prompt": "a"}, {"prompt": "b", "sampling_params": {"top_p": 7}}]
    assert len(process(rows[:1], continue_on_error=False)) == 1
    with pytest.raises(UserError, match="`top_p` must be between"):
        process(rows, continue_on_error=False)


@pytest.mark.parametrize(("failures", "text", "error"), [(1, "bb", ""), (2, "", "injected fault")])
def test_a_row_that_the_backend_failed_runs_once_more(process, monkeypatch, failures, text, error):
    events_of, batches = ray_stages.events_of, []

    async def fail_the_last(model, tasks):
        batches.append(len(tasks))
        async for index, event in events_of(model, tasks):
            fails = index == len(tasks) - 1 and len(batches) <= failures
            yield index, Failed("injected fault") if fails else event

    monkeypatch.setattr(ray_stages, "events_of", fail_the_last)
    monkeypatch.setattr(ray_stages, "PAUSE_SECONDS", 0)
    first, refused, last = process([{"prompt": "a"}, {}, {"prompt": "b"}])
    assert batches == [3, 1]
    assert first["generated_text"] == "aa"
    assert "no `prompt`" in refused["__inference_error__"]
    assert (last["generated_text"], last["__inference_error__"]) == (text, error)


def test_only_the_nulls_that_arrow_added_are_dropped():
    schema = {"type": "object", "properties": {"unit": {"default": None}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    padded = [{"role": "user", "content": "Hi", "name": None}]
    prepared = ray_stages.prepare({"messages": padded}, RowTasks({}), lambda row: {"tools": tools})
    body = json.loads(pickle.loads(prepared["task"]).body)
    assert (body["tools"], body["messages"]) == (tools, [{"role": "user", "content": "Hi"}])


def test_a_failed_row_passes_through_a_second_processor(process):
    rows = [{"prompt": "a", "sampling_params": {"top_p": 7}}, {"prompt": "b"}]
    drafts = process(rows, postprocess=lambda row: {"draft": row["generated_text"][0]})
    bad, good = process(drafts, preprocess=lambda row: {"prompt": row["draft"]})
    assert "`top_p`" in bad["__inference_error__"]
    assert (good["generated_text"], good["__inference_error__"]) == ("bb", "")
