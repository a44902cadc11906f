"""The page's Ray Data example runs in test_ray.py, which has a cluster."""

import os
import sys
from pathlib import Path

import pyarrow.parquet as pq

from tests.offline.examples import blocks
from tests.offline.jobs import read_jsonl
from tests.offline.namespace import run_confined


def test_the_python_examples(capsys):
    exec("\n".join(block for block in blocks("python") if "import ray" not in block), {})
    printed = capsys.readouterr().out
    assert "Paris" in printed
    assert printed.endswith(("yes\n`prompt` cannot be empty\n", "no\n`prompt` cannot be empty\n"))


def test_the_shell_examples(tmp_path, default_model):
    lines = "".join(blocks("bash")).splitlines()
    script = "\n".join(line for line in lines if not line.startswith("pip install"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ran = run_confined(["sh", "-ec", script], tmp_path, {"PATH": path, "BACKEND": "synthetic"})
    assert ran.returncode == 0, ran.stderr
    assert read_jsonl(tmp_path / "responses.jsonl")[0]["response"]["status_code"] == 200
    on_ray = read_jsonl(tmp_path / "answers.jsonl")
    assert [row["id"] for row in on_ray if row["generated_text"]] == ["1", "2"]
    assert on_ray == pq.read_table(tmp_path / "answers.parquet").to_pylist()
