"""The Ray Data processor's stages, one after another, with no cluster."""

import asyncio

import pyarrow as pa
import pytest

from tgi_trtllm._batch import ray_stages
from tgi_trtllm._batch.rows import RowTasks
from tgi_trtllm._options import RuntimeOptions


@pytest.fixture(scope="module")
def process(default_model):
    engine = ray_stages.EngineActor(RuntimeOptions.of(default_model, backend="synthetic"))

    async def answer(batch):
        return [row async for table in engine(batch) for row in table.to_pylist()]

    def process(rows, preprocess=None, postprocess=None):
        prepared = [
            ray_stages.prepare(row, RowTasks({"max_tokens": 2}), preprocess) for row in rows
        ]
        answered = asyncio.run(answer(pa.Table.from_pylist(prepared)))
        return [ray_stages.finish(row, postprocess) for row in answered]

    yield process
    engine._model.close()


def test_the_sampling_parameters_of_rays_own_example(process):
    params = {"temperature": 0.3, "max_tokens": 3, "detokenize": False}
    (row,) = process([{"prompt": "a", "sampling_params": params}])
    assert (row["generated_text"], row["__inference_error__"]) == ("aaa", "")


def test_a_failed_row_passes_through_a_second_processor(process):
    rows = [{"prompt": "a", "sampling_params": {"top_p": 7}}, {"prompt": "b"}]
    drafts = process(rows, postprocess=lambda row: {"draft": row["generated_text"][0]})
    bad, good = process(drafts, preprocess=lambda row: {"prompt": row["draft"]})
    assert "`top_p`" in bad["__inference_error__"]
    assert (good["generated_text"], good["__inference_error__"]) == ("bb", "")
