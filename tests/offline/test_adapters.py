"""Adapters and priorities without a server. The synthetic backend shows only which were named."""

import pickle

import pytest

from tests.offline.jobs import read_jsonl, run_job, write_jsonl
from tests.support.adapters import empty_adapter
from tgi_trtllm import LLM, SamplingParams, UserError
from tgi_trtllm._batch import ray_stages
from tgi_trtllm._batch.rows import RowTasks
from tgi_trtllm._jobs.settings import ModelSettings, difference
from tgi_trtllm._options import RuntimeOptions


@pytest.fixture
def keywords(tmp_path):
    return {"backend": "synthetic", "lora_adapters": f"7={empty_adapter(tmp_path / 'adapter')}"}


def test_llm(default_model, keywords, echo):
    with LLM(default_model, **keywords) as llm:
        assert llm.generate("a", SamplingParams(adapter_id="7", max_tokens=2)).text == "aa"
        with pytest.raises(UserError, match="`adapter_id` names none of the adapters"):
            llm.generate("a", {"adapter_id": "other"})
    with pytest.raises(UserError, match="--lora-adapters"):
        echo.generate("a", {"adapter_id": "7"})


def test_a_model_column_counts_only_with_adapters(default_model, keywords, tmp_path):
    rows = [{"prompt": "a", "model": name} for name in ("7", None, "other")]
    rows.append({"prompt": "a", "sampling_params": {"adapter_id": "other"}})
    source, target = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    run_job(source, target, options=RuntimeOptions.of(default_model, **keywords))
    errors = [row["error"] and row["error"].split()[0] for row in read_jsonl(target)]
    assert errors == [None, None, "`model`", "`adapter_id`"]
    run_job(source, target, overwrite=True)
    assert [row["error"] for row in read_jsonl(target)[:3]] == [None] * 3

    prepared = ray_stages.prepare(rows[0], RowTasks({}, has_adapters=True), None)
    assert '"model":"7"' in pickle.loads(prepared["task"]).body


def test_a_job_does_not_resume_with_other_adapters(default_model, keywords, tmp_path):
    def settings(**changes):
        return ModelSettings(RuntimeOptions.of(default_model, **keywords | changes)).values

    before = settings()
    assert difference(before, settings(max_loras=1)) is None
    assert "the adapters" in difference(before, settings(lora_adapters=None))
    (tmp_path / "adapter/adapter_model.safetensors").write_text("trained further")
    assert "the adapters" in difference(before, settings())


def test_an_urgent_prompt_passes_more_than_the_backend_is_given_at_once(echo):
    prompts = [f"{number:04}" for number in range(1000)]
    params = [{"max_tokens": 4}] * 999 + [{"max_tokens": 4, "priority": -1}]
    order = [chunk.prompt_index for chunk in echo.stream(prompts, params) if chunk.finish_reason]
    assert order.index(999) < 256
    assert [result.text for result in echo.generate(prompts, params)] == prompts
    with pytest.raises(UserError, match="Prompt 1: `top_p`"):
        echo.generate(["a", "b"], [{"max_tokens": 1}, {"top_p": 7, "priority": -1}])
