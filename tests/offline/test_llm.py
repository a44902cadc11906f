import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tgi_trtllm import SamplingParams, UserError
from tgi_trtllm._options import (
    BackendOptions,
    EngineOptions,
    ImageOptions,
    ModelOptions,
    RuntimeOptions,
)

GREEDY = SamplingParams(max_tokens=6, temperature=0)
SHORT = SamplingParams(max_tokens=4)
QUESTION = [{"role": "user", "content": "Name a river."}]
TOOL = {
    "type": "function",
    "function": {
        "name": "light",
        "parameters": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}},
            "required": ["on"],
            "additionalProperties": False,
        },
    },
}


def test_text_tokens_and_scores_are_those_of_transformers(llm, reference):
    prompts = ["The capital of France is", "1, 2, 3,"]
    params = SamplingParams(max_tokens=6, temperature=0, logprobs=2, prompt_logprobs=True)
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        expected, ids = reference.greedy(prompt, 6), reference.tokenizer(prompt).input_ids
        (output,) = result.outputs
        assert (result.prompt, result.prompt_token_ids) == (prompt, ids)
        assert (output.text, output.token_ids) == (expected.text, expected.ids)
        assert output.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        table = reference.logprobs(ids)
        assert list(output.top_logprobs[0]) == table[-1].topk(2).indices.tolist()
        scores = [table[index, id].item() for index, id in enumerate(ids[1:])]
        assert result.prompt_logprobs[0] is None
        assert result.prompt_logprobs[1:] == pytest.approx(scores, abs=1e-3)


def test_a_chat_gets_the_models_template_whole_and_streamed(llm, reference):
    text = reference.tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, tokenize=False
    )
    result = llm.chat(QUESTION, GREEDY)
    assert result.prompt == text
    assert result.token_ids == reference.greedy(text, 6).ids
    chunks = list(llm.stream(QUESTION, GREEDY))
    assert "".join(chunk.text for chunk in chunks) == result.text
    assert [chunk.finish_reason for chunk in chunks][-2:] == [None, result.finish_reason]


def test_a_forced_tool_call_is_parsed(llm):
    params = SamplingParams(max_tokens=60, temperature=0)
    result = llm.chat(QUESTION, params, tools=[TOOL], tool_choice=TOOL)
    (call,) = result.outputs[0].tool_calls
    assert (result.finish_reason, call.name) == ("tool_calls", "light")
    assert json.loads(call.arguments) in ({"on": True}, {"on": False})


def test_results_keep_input_order_beyond_what_is_in_flight(echo):
    count = 1000
    params = [{"max_tokens": 1 + number * 7 % 23} for number in range(count)]
    results = echo.generate(([100 + number] for number in range(count)), params)
    expected = [[100 + number] * each["max_tokens"] for number, each in enumerate(params)]
    assert [result.token_ids for result in results] == expected


@pytest.mark.parametrize("given", [[7, 8], (7, 8), np.array([7, 8]), [np.int64(7), np.int32(8)]])
def test_one_list_of_ids_is_one_prompt(echo, given):
    assert echo.generate(given, SHORT).token_ids == [7, 8, 7, 8]


def test_many_prompts_give_a_list(echo):
    assert echo.generate([], SHORT) == []
    assert [r.token_ids[0] for r in echo.generate(np.array([[7], [8]]), SHORT)] == [7, 8]
    assert len(echo.chat([QUESTION, QUESTION], SHORT)) == 2


def test_a_column_of_a_table_is_many_prompts(echo):
    column = pa.table({"prompt": ["a", "b"]})["prompt"]
    assert [result.text for result in echo.generate(column, SHORT)] == ["aaaa", "bbbb"]
    results = echo.generate(pd.Series([7, "b"]), SHORT, raise_errors=False)
    assert [result.text for result in results] == ["", "bbbb"]
    chats = pa.table({"messages": [QUESTION] * 2}).to_pandas()["messages"]
    assert {chunk.prompt_index for chunk in echo.stream(chats, SHORT)} == {0, 1}


@pytest.mark.parametrize(
    ("content", "params"), [(float("nan"), SHORT), ("Hi", {"temperature": float("nan")})]
)
def test_a_chat_that_cannot_be_sent_is_named_or_kept(echo, content, params):
    call = [QUESTION, [{"role": "user", "content": content}], QUESTION], [SHORT, params, SHORT]
    for results in (
        echo.chat(*call, raise_errors=False),
        asyncio.run(echo.chat_async(*call, raise_errors=False)),
    ):
        assert [len(result.token_ids) for result in results] == [4, 0, 4]
        assert "only what JSON can" in results[1].error
    for method in (echo.chat, echo.stream):
        with pytest.raises(UserError, match="Prompt 1: "):
            list(method(*call))


@pytest.mark.parametrize(
    "params",
    [{"stop": "two"}, {"stop_token_ids": [827]}, {"n": 2}, {"top_p": 7}, {"min_tokens": 99}],
)
def test_answers_and_refusals_are_the_servers(echo, synthetic_server, params):
    params = {"max_tokens": 5} | params
    body = synthetic_server.http.post("/v1/completions", json={"prompt": "one two"} | params).json()
    result = echo.generate("one two", params, raise_errors=False)
    assert result.error == body.get("error", {}).get("message")
    assert [(o.text, o.finish_reason, o.stop_reason) for o in result.outputs] == [
        (c["text"], c["finish_reason"], c.get("stop_reason")) for c in body.get("choices", [])
    ]


@pytest.mark.parametrize("bad", ["", None, [-1], [10**6], b"hi", "\ud800", [5] * 9000])
def test_a_bad_prompt_is_named_or_kept(echo, bad):
    with pytest.raises(UserError, match="Prompt 1: `prompt`"):
        echo.generate(["a", bad, "b"], SHORT)
    results = echo.generate(["a", bad, "b"], SHORT, raise_errors=False)
    assert [(r.text, r.error is None) for r in results] == [
        ("aaaa", True),
        ("", False),
        ("bbbb", True),
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(QUESTION), "Give messages to `chat`"),
        (lambda llm: llm.chat("Hi"), "`chat` takes messages"),
        (lambda llm: llm.generate(None), "not NoneType"),
        (lambda llm: llm.generate(pd.DataFrame({"prompt": ["a"]}), SHORT), "Give one column"),
        (lambda llm: llm.generate("a", {"max_new_tokens": 3}), "Use `max_tokens`"),
        (lambda llm: llm.generate("a", {"temperature": float("nan")}), "only what JSON can"),
        (lambda llm: llm.generate(["a", "b"], [SHORT]), "2 prompts and 1 sets"),
        (lambda llm: llm.chat(QUESTION, tool=[]), "Use `tools`"),
        (lambda llm: llm.chat([{"content": "Hi"}]), r"`messages\[0\].role` is required"),
        (lambda llm: list(llm.stream("a", tools=[TOOL])), "`tools` is for messages"),
        (lambda llm: type(llm)("gpt2", max_model_len=9), "Use `max_total_tokens`"),
    ],
)
def test_a_mistake_names_its_cure(echo, call, message):
    with pytest.raises(UserError, match=message):
        call(echo)


def test_a_stream_of_many_tells_its_answers_apart(echo):
    found = {}
    for chunk in echo.stream([[100 + number] for number in range(300)], {"max_tokens": 2, "n": 2}):
        found.setdefault((chunk.prompt_index, chunk.output_index), []).extend(chunk.token_ids)
    assert found == {(number, n): [100 + number] * 2 for number in range(300) for n in (0, 1)}


def test_threads_and_event_loops_share_one_engine(echo):
    async def ask(id):
        streamed = [c.token_ids[0] async for c in echo.stream_async([id], SHORT)]
        (listed,) = await echo.generate_async([[id]], SHORT)
        blocking = echo.generate([id], SHORT)  # As in a notebook, whose loop is always running.
        return streamed, listed.token_ids, blocking.token_ids

    async def ask_many(first):
        assert (await echo.chat_async(QUESTION, SHORT)).prompt.endswith("assistant\n")
        return await asyncio.gather(*map(ask, range(first, first + 20)))

    with ThreadPoolExecutor(3) as threads:
        found = threads.map(lambda first: asyncio.run(ask_many(first)), [100, 120, 140])
    assert [each for some in found for each in some] == [([id] * 4,) * 3 for id in range(100, 160)]


def test_progress_counts_prompts(echo, capsys):
    echo.generate(["a", "b", "c"], SHORT)
    assert capsys.readouterr().err == ""
    echo.generate(["a", "b", "c"], SHORT, progress=True)
    assert "3/3" in capsys.readouterr().err


def test_every_typed_option_exists():
    groups = ModelOptions, BackendOptions, ImageOptions
    real = {field.name for options in groups for field in fields(options)}
    real |= {field.name for field in fields(RuntimeOptions)} - {"backend"}
    assert set(EngineOptions.__annotations__) - real == {"backend"}
