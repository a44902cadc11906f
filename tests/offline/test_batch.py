import csv
import datetime
import decimal
import json
import subprocess

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from tokenizers import Tokenizer

from tests.offline.jobs import command, read_jsonl, run_job, write_jsonl
from tests.support.models import model_folder
from tests.support.server import environment, run_cli
from tgi_trtllm import UserError

QUESTION = [{"role": "user", "content": "Hi"}]


def test_openai_lines_get_the_servers_responses(tmp_path, synthetic_server):
    requests = [
        ("/v1/chat/completions", {"messages": QUESTION, "max_tokens": 5, "logprobs": True}),
        ("/v1/completions", {"prompt": ["one two", "é"], "max_tokens": 4, "stop": "two"}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1, "top_p": 7}),
        ("/v1/responses", {"input": "Hi"}),
        ("/v1/embeddings", {"input": "Hi"}),
        ("/v1/completions", {"prompt": "a", "stream": True}),
    ]
    lines = [
        {"custom_id": f"q{number}", "method": "POST", "url": url, "body": body}
        for number, (url, body) in enumerate(requests)
    ]
    source, target = write_jsonl(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    ran = subprocess.run(
        command(source, target, "--max-tokens", 2),
        env=environment(),
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, ran.stdout) == (0, f"3 done, 3 failed: {target}\n"), ran.stderr
    assert "line 3 failed: `top_p`" in ran.stderr
    assert "6/6" in ran.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]

    found = read_jsonl(target)
    assert [line["custom_id"] for line in found] == [line["custom_id"] for line in lines]
    assert [line["error"] is None for line in found] == [True, True, False, True, False, False]
    for (url, body), line in zip(requests[:3], found, strict=False):
        served = synthetic_server.http.post(url, json=body)
        assert line["response"]["status_code"] == served.status_code
        for field in ("choices", "usage", "error"):
            assert line["response"]["body"].get(field) == served.json().get(field)
    ChatCompletion.model_validate(found[0]["response"]["body"])
    Completion.model_validate(found[1]["response"]["body"])
    assert found[3]["response"]["body"]["usage"]["output_tokens"] == 2


def test_rows_keep_their_columns_and_a_bad_one_carries_its_error(tmp_path):
    rows = [
        {"prompt": "a", "tags": {"deep": [1, None]}, "error": "theirs"},
        {"prompt": "b", "sampling_params": {"max_tokens": 1}},
        {"messages": QUESTION, "prompt": "unused", "sampling_params": {"stop": "\n"}},
        {"messages": str(QUESTION), "sampling_params": '{"stop": "\\n"}'},
        {"tokenized_prompt": [81]},
        {"prompt": None},
        {"prompt": "\ud800"},
        {"prompt": 7},
        {"messages": "Hi"},
        {"prompt": "a", "sampling_params": {"max_token": 1}},
        {"prompt": "a", "sampling_params": {"n": 2}},
        {"prompt": "a", "sampling_params": {"logprobs": 0}},
    ]
    counts = run_job(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "new" / "out.jsonl")
    found = read_jsonl(tmp_path / "new" / "out.jsonl")
    assert (counts.done, counts.failed) == (5, 7)
    assert [{name: new[name] for name in old} for old, new in zip(rows, found, strict=True)] == rows
    assert [(row["generated_text"], row["finish_reason"]) for row in found[:5]] == [
        ("aaa", "length"),
        ("b", "length"),
        ("system", "stop"),
        ("system", "stop"),
        ("aaa", "length"),
    ]
    causes = ["no `prompt`", "Unicode", "must be text", "not JSON", "`max_tokens`", "`n`", "column"]
    assert all(cause in row["error_2"] for cause, row in zip(causes, found[5:], strict=True))


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv", "openai.jsonl"])
def test_a_null_in_a_tools_schema_reaches_the_prompt(tmp_path, synthetic_server, name):
    schema = {"type": "object", "properties": {"unit": {"enum": ["C", None], "default": None}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    chat = {"messages": QUESTION, "tools": tools}
    served = synthetic_server.http.post("/chat_tokenize", json=chat).json()
    assert '"default": null' in served["templated_text"]

    source = tmp_path / name
    if name == "in.csv":
        pd.DataFrame([{key: json.dumps(value) for key, value in chat.items()}]).to_csv(source)
    else:
        request = {"url": "/v1/chat/completions", "body": chat}
        write_jsonl(source, [chat if name == "in.jsonl" else request])
    run_job(source, tmp_path / "out.jsonl")
    (row,) = read_jsonl(tmp_path / "out.jsonl")
    count = row.get("num_input_tokens") or row["response"]["body"]["usage"]["prompt_tokens"]
    assert count == len(served["tokenize_response"])


def test_any_column_can_be_the_prompt(tmp_path):
    source, target = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("Question,Type\na,math\nb,prompt\nc,poem\n")
    flags = ("--backend", "synthetic", "-i", source, "-o", target, "--max-tokens", 2)
    refused = run_cli("batch", "--model-id", model_folder(), *flags)
    assert refused.returncode == 1
    assert all(words in refused.stderr for words in ("Question,Type", "--prompt-column"))
    run_cli("batch", "--model-id", model_folder(), *flags, "--prompt-column", "Question")
    found = [(row["Type"], row["generated_text"]) for row in read_jsonl(target)]
    assert found == [("math", "aa"), ("prompt", "bb"), ("poem", "cc")]


def test_answers_come_back_from_a_csv_as_they_were(tmp_path):
    answers = ["- item", "=1+1", "'Tis", "'=1", "007", "a\r\nb", "plain"]
    tokenizer = Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    rows = [
        {"prompt": text, "sampling_params": {"max_tokens": len(tokenizer.encode(text))}}
        for text in answers
    ]
    run_job(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.csv")
    cells = pd.read_csv(tmp_path / "out.csv", dtype=str)["generated_text"]
    assert not cells.str.match("[-=0]").any()
    assert list(cells.str.removeprefix("'")) == answers

    run_job(tmp_path / "out.csv", tmp_path / "again.jsonl")
    again = read_jsonl(tmp_path / "again.jsonl")
    assert [row["generated_text"] for row in again] == answers
    assert [row["generated_text_2"] for row in again] == answers


def test_what_is_empty_is_not_set(tmp_path):
    rows = [
        {"messages": []},
        {"messages": "[]"},
        {"tools": []},
        {"sampling_params": " "},
        {"sampling_params": '{"max_tokens": null}'},
    ]
    source = write_jsonl(tmp_path / "in.jsonl", (row | {"prompt": "a"} for row in rows))
    run_job(source, tmp_path / "out.jsonl")
    assert [row["generated_text"] for row in read_jsonl(tmp_path / "out.jsonl")] == ["aaa"] * 5


def test_openais_names_mean_something_only_in_its_format(tmp_path):
    row = {"Custom ID": "q", "URL": "/v1/completions", "Body": {"prompt": "b"}}
    run_job(write_jsonl(tmp_path / "in.jsonl", [row]), tmp_path / "openai.jsonl")
    (line,) = read_jsonl(tmp_path / "openai.jsonl")
    assert (line["custom_id"], line["response"]["status_code"]) == ("q", 200)
    run_job(write_jsonl(tmp_path / "in.jsonl", [row | {"prompt": "a"}]), tmp_path / "rows.jsonl")
    assert list(read_jsonl(tmp_path / "rows.jsonl")[0])[:3] == list(row)


def test_parquet_from_pandas_and_spark(tmp_path):
    frame = pd.DataFrame(
        {"Count": pd.array([2**60 + 1, None], "Int64")}, pd.Index([5, 9], name="k")
    )
    messages = pa.array([QUESTION] * 2, pa.list_(pa.map_(pa.string(), pa.string())))
    pq.write_table(pa.table(frame).append_column("Messages", messages), tmp_path / "in.parquet")
    assert run_job(tmp_path / "in.parquet", tmp_path / "out.parquet").done == 2
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet")[["Count"]], frame)


@pytest.fixture
def typed_table(tmp_path):
    table = pa.table(
        {
            "Prompt": ["=", "b"],
            "when": [datetime.datetime(2026, 1, 2, 3, 4), None],
            "price": [decimal.Decimal("1.50"), decimal.Decimal("-2.25")],
            "score": pa.array([float("nan"), 0.5], pa.float32()),
            "sampling_params": [{"max_tokens": 1}, {"temperature": 0.0}],
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    return pq.read_table(tmp_path / "in.parquet")


def test_parquet_keeps_its_types(tmp_path, typed_table):
    run_job(tmp_path / "in.parquet", tmp_path / "out.parquet")
    found = pq.read_table(tmp_path / "out.parquet")
    assert found.schema.types[:5] == typed_table.schema.types
    assert found["price"] == typed_table["price"]
    assert found["generated_text"].to_pylist() == ["=", "bbb"]
    assert found["num_generated_tokens"].to_pylist() == [1, 3]


def test_parquet_becomes_csv_and_jsonl(tmp_path, typed_table):
    run_job(tmp_path / "in.parquet", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["prompt"], first["generated_text"], second["price"]) == ("'=", "'=", "-2.25")
    run_job(tmp_path / "in.parquet", tmp_path / "out.jsonl")
    first = read_jsonl(tmp_path / "out.jsonl")[0]
    assert (first["when"], first["score"]) == ("2026-01-02T03:04:00", None)


def test_loose_jsonl_becomes_parquet(tmp_path):
    rows = [
        {"prompt": "a", "n": 1, "mixed": 1, "huge": 2**70},
        {"prompt": "b", "n": 0.5, "mixed": [2], "late": True},
    ]
    run_job(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.parquet", chat=True)
    columns = ["n", "mixed", "huge", "late", "generated_text"]
    assert pq.read_table(tmp_path / "out.parquet", columns=columns).to_pydict() == {
        "n": [1.0, 0.5],
        "mixed": ["1", "[2]"],
        "huge": [str(2**70), None],
        "late": [None, True],
        "generated_text": ["system\n", "system\n"],
    }


@pytest.mark.parametrize(
    ("rows", "output", "message"),
    [
        ([], "out.jsonl", "has no rows"),
        ([{"question": "Hi"}], "out.jsonl", "Its columns: question"),
        ([{"prompt": "Hi"}], "out.xlsx", "ends in one of"),
        ([{"prompt": "Hi"}], "in.jsonl", "is the input"),
        ([{"prompt": "Hi"}], "taken.csv", "--overwrite"),
        ([{"prompt": "Hi"}], "taken.csv/out.csv", "was not written"),
        ([{"url": "/v1/completions", "body": {}}], "out.csv", "must be a .jsonl"),
    ],
)
def test_a_job_that_cannot_work_changes_no_file(tmp_path, rows, output, message):
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    (tmp_path / "taken.csv").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(UserError, match=message):
        run_job(source, tmp_path / output)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
