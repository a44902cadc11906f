"""From a message to the answer, on the embedded engine, against transformers."""

import asyncio
import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import tgi_trtllm_client
from tests.embedded.vision import IMAGE
from tests.images.checkpoints import NAMES, greedy, inputs_of, picture, save_checkpoint, saved, user
from tests.support.models import model_folder
from tests.support.server import Server, run_cli
from tgi_trtllm import LLM, UserError
from tgi_trtllm._batch import ray_stages
from tgi_trtllm._batch.rows import RowTasks
from tgi_trtllm._options import RuntimeOptions

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": True, "ignore_eos": True}
PROCESSOR_KWARGS = {
    "idefics3": {"size": {"longest_edge": 72}},
    "gemma3": {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30},
    "gemma4-moe": {"max_soft_tokens": 140},
}


@pytest.mark.parametrize("name", NAMES)
def test_each_family(name, tmp_path):
    model, processor = save_checkpoint(tmp_path, name)
    changes = PROCESSOR_KWARGS.get(name, {})
    first = [user("One\n", picture(0), "\nand", picture(1, (30, 80)))]
    chats = [
        first,
        first,
        [user("One\n", picture(3), "\nand", picture(1, (30, 80)))],
        [*first, user("Two.") | {"role": "assistant"}, user(picture(2, (3, 3)), "And this?")],
        [user("No picture.")],
    ]
    options = {"max_batch_prefill_tokens": 150, "mm_processor_kwargs": changes}
    with LLM(tmp_path, backend="embedded", device="cpu", dtype="float32", **options) as llm:
        results = [llm.chat(first, GREEDY), *llm.chat(chats[1:], GREEDY)]
        # Not every template prints a tool's images, or knows of tools at all.
        call = {"id": "c", "function": {"name": "look", "arguments": "{}"}}
        result = first[0] | {"role": "tool", "tool_call_id": "c"}
        of_tool = llm.chat(
            [user("Look."), {"role": "assistant", "tool_calls": [call]}, result], GREEDY
        )
    assert of_tool.prompt_token_ids.count(IMAGE) == results[0].prompt_token_ids.count(IMAGE)
    for messages, result in zip(chats, results, strict=True):
        inputs = inputs_of(processor, messages, **changes)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        ids, logprobs = greedy(model, inputs, 6)
        assert result.token_ids[: len(ids)] == ids
        assert result.outputs[0].logprobs[: len(ids)] == pytest.approx(logprobs, abs=1e-3)
    assert results[1].cached_tokens > results[2].cached_tokens


def test_the_trained_smolvlm_and_the_documented_example(capsys, monkeypatch):
    """In fewer tiles than by default, to spare the CPU."""
    folder = model_folder("HuggingFaceTB/SmolVLM-256M-Instruct")
    smaller = {"size": {"longest_edge": 1024}}
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/images.md").read_text(), re.S)[1]
    assert example in (ROOT / "README.md").read_text()
    flags = ["--model-id", folder, "--device", "cpu", "--dtype", "float32"]
    with Server(*flags, "--mm-processor-kwargs", json.dumps(smaller)) as server:
        monkeypatch.chdir(ROOT)
        client = tgi_trtllm_client.Client(server.url)
        monkeypatch.setattr(tgi_trtllm_client, "Client", lambda: client)
        exec(example, names := {})
    answer, question = names["answer"], names["question"]["text"]

    processor = AutoProcessor.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    chart = Image.open(ROOT / "docs/latency-throughput.png")
    inputs = inputs_of(processor, [user(chart, question)], **smaller)
    ids, _ = greedy(model, inputs, 64)
    assert answer.usage["prompt_tokens"] == inputs["input_ids"].shape[1]
    assert answer.usage["completion_tokens"] == len(ids)
    assert capsys.readouterr().out == processor.decode(ids, skip_special_tokens=True) + "\n"


def test_ray_datas_stages_take_every_form(qwen_folder, processor, listed_host, tmp_path):
    """They share their way to the router with `LLM` and `batch`."""
    turned, exif = picture(0, (30, 50)), Image.Exif()
    exif[0x0112] = 6
    (path := tmp_path / "turned.jpg").write_bytes(file := saved(turned, "JPEG", exif=exif))
    wide = [path, file, {"bytes": file, "path": None}, Image.open(io.BytesIO(file))]
    wide += [np.asarray(picture(0)), picture(0).convert("CMYK")]
    bad = {
        str(path): "is not a URL",
        tmp_path / "missing.png": "No such file",
        7: "this int is none",
        f"{listed_host.url}/picture": "fetches none until it is given --allowed-media-domains",
    }
    options = {"backend": "synthetic", "mm_processor_kwargs": {"max_pixels": 32 * 32}}
    engine = ray_stages.EngineActor(RuntimeOptions.of(qwen_folder, **options))

    def ask(row):
        return {"messages": [{"role": "user", "content": [{"type": "image", **row}]}]}

    async def answer(rows):
        batch = pa.Table.from_pylist(rows)
        return [row async for table in engine(batch) for row in table.to_pylist()]

    try:
        tasks = RowTasks({"max_tokens": 1})
        rows = [ray_stages.prepare({"image": image}, tasks, ask) for image in (*wide, *bad)]
        rows = [ray_stages.finish(row, None) for row in asyncio.run(answer(rows))]
    finally:
        engine._model.close()
    size = {"shortest_edge": 16**2, "longest_edge": 32**2}
    ids = inputs_of(processor, [user(picture(0))], size=size)["input_ids"][0].tolist()
    assert [row["prompt_token_ids"] for row in rows[: len(wide)]] == [ids] * len(wide)
    for row, reason in zip(rows[len(wide) :], bad.values(), strict=True):
        assert reason in row["__inference_error__"]
    assert listed_host.paths == []


def test_batch_reads_images_from_parquet(qwen_folder, processor, tmp_path):
    chats = [[user(saved(picture(0)), "What?")], [user(b"not an image")]]
    pq.write_table(pa.table({"messages": chats}), tmp_path / "in.parquet")
    flags = ["--model-id", qwen_folder, "--backend", "synthetic", "--max-tokens", 1]
    run_cli("batch", "-i", tmp_path / "in.parquet", "-o", tmp_path / "out.parquet", *flags)
    good, bad = pq.read_table(tmp_path / "out.parquet").to_pylist()
    expected = inputs_of(processor, [user(picture(0), "What?")])["input_ids"].shape[1]
    assert (good["num_input_tokens"], good["error"]) == (expected, None)
    assert "is not a JPEG" in bad["error"]


def test_a_setting_that_the_processor_lacks_stops_the_start(qwen_folder, processor):
    with pytest.raises(UserError, match=r"--mm-processor-kwargs: .* has no max_pixel\."):
        LLM(qwen_folder, backend="synthetic", mm_processor_kwargs={"max_pixel": 4096})
