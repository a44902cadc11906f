import csv
import io
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tgi_trtllm import UserError
from tgi_trtllm._batch.columns import InputColumns, read_options
from tgi_trtllm._jobs.files.csv import write as write_csv
from tgi_trtllm._jobs.files.row import Cell
from tgi_trtllm._jobs.input import JobInput

ROWS = [{"id": "1", "prompt": 'Café, or "tea"; which?'}, {"id": "2", "prompt": "a\n\nb"}]
CSV = 'id,prompt\n1,"Café, or ""tea""; which?"\n2,"a\n\nb"\n'
JSONL = '{"id": "1", "prompt": "Café, or \\"tea\\"; which?"}\n{"id": "2", "prompt": "a\\n\\nb"}\n'

ANY_TEXT = {
    "clean": lambda text: text.encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "letter case": lambda text: text.replace("prompt", "Prompt ").encode(),
}


def delimited(delimiter):
    return CSV.replace("id,", f"id{delimiter}").replace(',"', f'{delimiter}"')


def read(tmp_path, name, content, encoding=None):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with closing(JobInput(path, read_options(encoding), InputColumns(path, None).add)) as rows:
        return [row.values for row in rows]


@pytest.mark.parametrize("save", ANY_TEXT.values(), ids=ANY_TEXT)
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", CSV), ("a.jsonl", JSONL), ("a.txt", CSV), ("a", JSONL)]
)
def test_how_a_file_was_saved_makes_no_difference(tmp_path, name, text, save):
    assert read(tmp_path, name, save(text)) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        delimited(";"),
        delimited("\t"),
        delimited(", "),
        "sep=;\n" + delimited(";"),
        'Questions for the 5" model, March\n,\n' + CSV + ",\n",
        "Prompt\n\n" + CSV,
        f"```csv\n{CSV}```\n",
        CSV.replace("prompt\n", "prompt,,\n").replace('"\n', '",,\n'),
        CSV.replace("\n2,", "\nid,prompt\n2,"),
        CSV.replace("\n2,", "\n\ufeffid,prompt\n2,"),
        "Messages,\n,\n" + CSV,
        "Columns: id, prompt, notes\n" + delimited(";"),
    ],
)
def test_how_a_table_was_laid_out_makes_no_difference(tmp_path, text):
    assert read(tmp_path, "a.csv", text) == ROWS


def test_one_column_has_no_delimiter(tmp_path):
    rows = read(tmp_path, "a.csv", 'prompt\nyes, or no; say\n"a, b"\nprompt\n')
    assert [row["prompt"] for row in rows] == ["yes, or no; say", "a, b", "prompt"]


@pytest.mark.parametrize("title", ["Asked\nby", "Last, first"])
def test_a_title_in_quotes_is_one_name(tmp_path, title):
    expected = [{title: "x", "prompt": " a"}]
    assert read(tmp_path, "a.csv", f'prompt,"{title}"\n a,x\n') == expected
    assert read(tmp_path, "a.csv", f'"{title}",prompt\nx, a\n') == expected


def test_a_row_that_holds_a_columns_name_is_no_header(tmp_path):
    prompts = ["Sum up my calls, messages, and mail", "b"]
    rows = read(tmp_path, "a.csv", "\n".join(["prompt", *prompts]))
    assert [row["prompt"] for row in rows] == prompts
    rows = read(tmp_path, "a.csv", "prompt,app\na,Messages\nb,Mail\n")
    assert [row["prompt"] for row in rows] == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "Question,Type\nWhat is 2+2?,math\nWrite a poem,prompt\nName a river,geography\n",
        "Question,Type\nWrite a poem,prompt\nName a river,geography\n",
        "Question,Type\n\nWrite a poem,prompt\n\nName a river,geography\n",
        "Word\nquick\nprompt\nswift\n",
        "App;Users\nMail;3\nMessages;4\nMaps;5\n",
    ],
)
def test_a_data_row_never_becomes_the_header(tmp_path, text):
    with pytest.raises(UserError, match=r"no header with a `prompt`.*--prompt-column"):
        read(tmp_path, "a.csv", text)


def test_every_skipped_line_is_reported(tmp_path, caplog):
    assert read(tmp_path, "a.csv", "March\n\n" + CSV.replace("\n2,", "\nid,prompt\n2,")) == ROWS
    assert [message.partition(": ")[2] for message in caplog.messages] == [
        "line 1 is above the header, and is skipped: 'March'",
        "line 5 repeats the header, and is skipped",
    ]


def parquet(names, *columns):
    file = io.BytesIO()
    pq.write_table(pa.table(list(columns), names), file)
    return file.getvalue()


def test_a_long_cell_and_a_named_encoding(tmp_path):
    assert read(tmp_path, "a.csv", "prompt\n" + "x" * 200_000) == [{"prompt": "x" * 200_000}]
    assert read(tmp_path, "a.csv", CSV.encode("cp1252"), "cp1252") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV.encode("cp1252"), "line 2: this is not UTF-8 text.*--encoding"),
        ("a.csv", CSV + "3,yes, or no\n", "line 6: this row has 3 cells"),
        ("a.csv", CSV + '3,"open\n4,more\n', "line 6: .* must end with one"),
        ("a.csv", "Title\nprompt,id,id\n", "line 2: 2 columns are named `id`"),
        ("a.csv", "id,question\n1,Hi\n", "no header with a `prompt`.*id,question"),
        ("a.csv", "Messages\nFrom March\n" + CSV, "line 1 and line 3 both look like the header"),
        ("a.csv", 'prompt\n"Hi", she said\n', "line 2: .*text follows a closing quote"),
        ("a.csv", "", "is empty"),
        ("a.csv", b"PK\x03\x04", "Save it as CSV"),
        ("a.jsonl", JSONL + '\n{"prompt": "cut', "line 4: this is not JSON"),
        ("a.jsonl", "Questions\n" + JSONL, "line 1: this is not JSON"),
        ("a.jsonl", JSONL + "7\n", "line 3: this is not a JSON object"),
        ("a.json", '[{"prompt": "Hi"}]', "line 1: this is a JSON array"),
        ("a.parquet", b"PAR1 cut short", "cannot be read as Parquet"),
    ],
)
def test_what_cannot_be_read_names_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_parquet_that_python_cannot_hold_names_the_cause(tmp_path):
    with pytest.raises(UserError, match="several columns are named `id`"):
        read(tmp_path, "a.parquet", parquet(["id", "id"], [1], [2]))
    with pytest.raises(UserError, match="out of range"):
        read(tmp_path, "a.parquet", parquet(["until"], pa.array([2**62], pa.timestamp("us"))))


def written(tmp_path, value):
    write_csv(tmp_path / "a.csv", ",", ["text"], [{"text": value}])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        return next(csv.DictReader(file))["text"]


@pytest.mark.parametrize(
    "text",
    [
        *("=1+1", " =A1", "+1", "- item", "@SUM(A1)", "\tx", Cell("=1+1")),
        *("007", "1e5", "1/2", "2024-01-02", "12:30", "Mar 1", "50%", "true", "1" * 16),
    ],
)
def test_text_stays_text_in_a_spreadsheet(tmp_path, text):
    assert written(tmp_path, text) == "'" + text


@pytest.mark.parametrize(
    "value", ["Café; 1=1", "42", "-1.5", "May", "3 pigs", -2, Cell("007"), Cell("-1,5")]
)
def test_what_a_spreadsheet_shows_as_it_is_stays_as_it_is(tmp_path, value):
    assert written(tmp_path, value) == str(value)
