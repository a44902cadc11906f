"""Fuzzes the readers of tables and progress files."""

import json
import re
from contextlib import closing, suppress
from itertools import count, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fuzzing import JSON, fuzz
from tgi_trtllm import UserError
from tgi_trtllm._batch.columns import read_options
from tgi_trtllm._batch.journal import Journal
from tgi_trtllm._capture.record import begin_or_resume
from tgi_trtllm._capture.spec import Spec
from tgi_trtllm._capture.stores.folder import Folder
from tgi_trtllm._jobs.files import csv
from tgi_trtllm._jobs.files.reading import read_rows
from tgi_trtllm._jobs.files.row import Cell

WORD = "WORD"
SYNTAX = [*",,,;\t|\n\n\n\r \"'", '""', "\r\n", "\ufeff", "```", "sep=;", "prompt", "Messages"]
RISKY = [*"'\"=+-@ \t\r\n,;/.%07e\0\ufeff", "true", "Mar", "prompt"]
TEXTS = st.lists(st.sampled_from(RISKY) | st.text(max_size=2), max_size=6).map("".join)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def read(path, notify=lambda notice: None):
    return [row.values for row in read_rows(path, read_options(), notify)]


@fuzz
@given(
    st.lists(st.sampled_from([*SYNTAX, *[WORD] * 8]), max_size=10),
    st.sampled_from(["prompt\n", "id,prompt\n", "prompt;id\n", ""]),
    st.lists(st.sampled_from([*SYNTAX, *[WORD] * 8]), max_size=25),
)
def test_no_text_in_a_table_is_lost_in_silence(folder, above, header, below):
    numbers = count()
    text = re.sub(WORD, lambda _: f"w{next(numbers)}w", "".join([*above, "\n", header, *below]))
    (path := folder / "table.csv").write_bytes(text.encode())
    notices = []
    try:
        rows = read(path, notices.append)
    except UserError:
        return
    if rows:
        words = re.findall(r"w\d+w", text)
        assert set(words) == set(re.findall(r"w\d+w", str([rows, notices])))


@fuzz
@given(
    st.integers(1, 3).flatmap(
        lambda width: st.lists(
            st.lists(st.sampled_from(["a", "b c", "prompt", "Messages"]), min_size=width).map(
                lambda cells: cells[:width]
            ),
            min_size=1,
        )
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_no_row_under_other_names_is_taken_for_a_header(folder, rows, delimiter, newline):
    table = [["Question", "Type", "Note"][: len(rows[0])], *rows]
    (path := folder / "table.csv").write_text("".join(delimiter.join(r) + newline for r in table))
    with pytest.raises(UserError, match="no header"):
        read(path)


@fuzz
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3), st.sampled_from(",\t"))
def test_what_is_written_to_a_table_is_read_back(folder, pairs, delimiter):
    rows = [
        {"prompt": Cell(cell), "generated_text": answer, "num_generated_tokens": "1"}
        for cell, answer in pairs
    ]
    csv.write(path := folder / "answers.csv", delimiter, list(rows[0]), rows)
    assert read(path) == rows


@fuzz
@given(
    st.lists(st.binary(max_size=6) | JSON.map(lambda value: json.dumps(value).encode() + b"\n")),
    st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"\0\0\xfe\xff", b"prompt\n", b"PAR1"]),
    st.sampled_from(["rows.jsonl", "rows.csv", "rows"]),
)
def test_any_bytes_are_rows_or_a_refusal(folder, pieces, start, name):
    (path := folder / name).write_bytes(start + b"".join(pieces))
    with suppress(UserError):
        assert all(isinstance(row, dict) for row in read(path))


@fuzz
@given(st.data())
def test_a_damaged_journal_gives_each_row_its_own_answer_or_none(folder, data):
    path, digests = folder / "out.progress", [bytes([row] * 8) for row in range(5)]
    answers = [(digest, True, json.dumps({"row": row})) for row, digest in enumerate(digests)]
    with closing(Journal(path, {"a": 1}, afresh=True)) as journal:
        journal.append(answers)
    header, *lines = path.read_bytes().splitlines(keepends=True)
    other_header = JSON.map(lambda value: json.dumps(value).encode() + b"\n")
    header = data.draw(st.just(header) | other_header)
    lines = data.draw(st.just(lines) | st.lists(st.sampled_from(lines) | st.binary(), max_size=7))
    content = header + b"".join(lines)
    # A crash cuts a file short, and may leave zeros in the place of its last blocks.
    cut = data.draw(st.integers(0, len(content)))
    path.write_bytes(content[:cut] + bytes(data.draw(st.integers(0, 3))))

    with suppress(UserError), closing(Journal(path, {"a": 1}, afresh=False)) as journal:
        kept = list(takewhile(journal.recall, digests))
        journal.append(answers[len(kept) :])
        assert list(journal.answers()) == [{"row": row} for row in range(5)]


@fuzz
@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
def test_samples_are_never_resumed_under_a_damaged_record(folder, content):
    spec = Spec(str(folder), "modelopt", (1,), True, 2)
    (folder / "data_0.pt").touch()
    (folder / "capture.json").write_bytes(content)
    with pytest.raises(UserError, match=r"[Uu]se another --output"):
        begin_or_resume(Folder(spec), spec, {"input": "digest"}, lambda: {"input": "digest"})
