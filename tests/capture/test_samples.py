import json
from collections import Counter

import pytest
import torch

from tests.capture.target import files_limited_to, files_under, id_rows, listed, write_rows
from tests.support.server import run_cli
from tgi_trtllm import UserError

FORMATS = ("speculators", "specforge", "modelopt")


@pytest.mark.parametrize("format", FORMATS)
def test_each_sample_is_transformers_for_its_row_alone(target, tmp_path, format):
    result = target.capture(id_rows(), tmp_path, format=format)
    target.assert_samples(result, id_rows(), format, tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_layers_rise_as_numbers_and_the_final_one_is_optional(target, tmp_path, format):
    result = target.capture(
        id_rows(2), tmp_path, format=format, layers=[11, 2, 0], final_layer=False
    )
    target.assert_samples(result, id_rows(2), format, tmp_path, (0, 2, 11), final_layer=False)


def test_the_data_set_stays_in_step_with_the_files(target, tmp_path):
    from datasets import load_from_disk

    rows = [
        {"prompt": "abc"},
        {"prompt": "x" * 64},
        {"input_ids": [7, 8, 8, 9], "loss_mask": [0, 1, 1, 0]},
    ]
    result = target.capture(rows, tmp_path, max_input_tokens=63)
    assert [(row.row, row.reason) for row in result.skipped] == [
        (1, "it has 64 tokens, and the limit is 63")
    ]
    data = load_from_disk(str(tmp_path))
    assert [row["input_ids"].tolist() for row in data] == [[97, 98, 99], [], [7, 8, 8, 9]]
    assert [row["loss_mask"].tolist() for row in data] == [[1, 1, 1], [], [0, 1, 1, 0]]
    assert list(data.with_format(None)["seq_len"]) == [3, 0, 4]
    assert torch.load(tmp_path / "token_freq.pt") == Counter([97, 98, 99, 8, 8])
    assert files_under(tmp_path) == listed(result)


def test_a_rerun_computes_only_what_is_missing(target, tmp_path):
    first = target.capture(id_rows(3), tmp_path, format="modelopt")
    kept = (tmp_path / first.samples[0].names[0]).stat().st_mtime_ns
    (tmp_path / first.samples[1].names[0]).rename(tmp_path / ".capture-killed.partial")
    second = target.capture(id_rows(3), tmp_path, format="modelopt")
    assert [sample.resumed for sample in second.samples] == [True, False, True]
    assert (tmp_path / first.samples[0].names[0]).stat().st_mtime_ns == kept
    target.assert_samples(second, id_rows(3), "modelopt", tmp_path)

    with pytest.raises(UserError, match="differs in input"):
        target.capture(id_rows(3)[::-1], tmp_path, format="modelopt")
    with pytest.raises(UserError, match="differs in format, layers"):
        target.capture(id_rows(3), tmp_path, layers=[1])


@pytest.mark.parametrize("name", ["utf-16.jsonl", "rows.csv", "rows.parquet"])
def test_files_are_read_as_batch_reads_them(target, tmp_path, name):
    import pandas as pd

    rows, path = id_rows(3), tmp_path / name
    if name == "rows.csv":
        pd.DataFrame(rows).to_csv(path, sep=";")
    elif name == "rows.parquet":
        pd.DataFrame(rows).to_parquet(path)
    else:
        path.write_text(write_rows(path, rows).read_text(), encoding="utf-16")
    result = target.capture(path, tmp_path / "out")
    target.assert_samples(result, rows, "speculators", tmp_path / "out")


@pytest.mark.parametrize("format", FORMATS)
def test_a_sample_of_another_row_is_computed_again(target, tmp_path, format):
    first = target.capture(id_rows(3), tmp_path, format=format)
    paths = [tmp_path / sample.names[0] for sample in first.samples]
    paths[0].write_bytes(paths[1].read_bytes())
    paths[1].write_bytes(b"damaged")
    second = target.capture(id_rows(3), tmp_path, format=format)
    assert [sample.resumed for sample in second.samples] == [False, False, True]
    target.assert_samples(second, id_rows(3), format, tmp_path)


def test_a_run_that_captured_nothing_does_not_bind_the_next(target, tmp_path):
    (tmp_path / "lost+found").mkdir()
    with pytest.raises(UserError, match="Use fp8"):
        target.capture(id_rows(1), tmp_path, quantize="awq")
    assert not target.capture([{"text": "a"}], tmp_path).samples
    result = target.capture(id_rows(1), tmp_path, format="modelopt")
    target.assert_samples(result, id_rows(1), "modelopt", tmp_path)


@pytest.mark.parametrize("format", ["speculators", "specforge"])
def test_a_failed_write_fails_the_job_and_leaves_no_part(target, tmp_path, format):
    rows = [{"input_ids": [5] * 10}, {"input_ids": [6] * 700}]
    with files_limited_to(2**20), pytest.raises(UserError, match=r"_1\.\w+: File too large"):
        target.capture(rows, tmp_path, format=format)
    assert len(files_under(tmp_path) - {"capture.json"}) == 1
    result = target.capture(rows, tmp_path, format=format)
    assert [sample.resumed for sample in result.samples] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "npz"}, "--format must be"),
        ({"layers": [2, 2]}, "different numbers"),
        ({"layers": [13]}, "from 0 to 12"),
        ({"speculate": 3}, "--speculate"),
        ({"backend": "executor"}, "embedded or llmapi"),
        ({"replicas": 0}, "--replicas"),
        ({}, "not a capture"),
    ],
)
def test_mistakes_are_refused(target, tmp_path, options, message):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match=message):
        target.capture(id_rows(1), tmp_path, **options)
    assert files_under(tmp_path) == {"notes.txt"}


def test_the_command_reports_every_row_that_it_skips(target, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [*id_rows(1), {"input_ids": [211]}])
    path.write_text("\ufeff" + path.read_text() + "\r\n{oops\n")
    flags = "--model-id", target.folder, "--input", path, "--output", tmp_path / "out"
    done = run_cli("capture", *flags, "--device", "cpu", "--layers", "10,3", "--no-final-layer")
    assert done.returncode == 3
    assert "Row 1 was not captured: it has token 211" in done.stderr
    assert "Row 2 was not captured: it is not JSON" in done.stderr
    result = json.loads((tmp_path / "out" / "result.json").read_text())
    assert result["layers"] == [3, 10]
    assert [[row["row"] for row in result[key]] for key in ("samples", "skipped")] == [[0], [1, 2]]
