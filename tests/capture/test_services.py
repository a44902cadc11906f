"""Mooncake and Ray, each for real, in a network namespace that has only loopback."""

import json
import sys
from ctypes.util import find_library
from importlib.util import find_spec

import pytest
import torch

from tests.capture.target import id_rows, write_rows
from tests.offline.namespace import run_confined
from tgi_trtllm._capture.result import Captured, CaptureResult


def test_mooncake_holds_torchspecs_keys(target, tmp_path):
    if not (find_spec("mooncake") and find_library("ibverbs")):
        pytest.skip("needs mooncake-transfer-engine and libibverbs")
    scene = [sys.executable, "-m", "tests.capture.mooncake_scene", target.folder, tmp_path / "seen"]
    done = run_confined(scene, tmp_path, {"MOONCAKE_LOCAL_BUFFER_SIZE": str(2**24)})
    assert done.returncode == 0, done.stderr[-4000:]
    seen = torch.load(tmp_path / "seen", weights_only=False)
    assert seen["resumed"] == [True, False, True]
    assert "differs in input" in seen["changed"]
    assert "No Mooncake master" in seen["absent"]
    assert "Mooncake refused" in seen["full"]

    def read(key, dtype):
        return torch.frombuffer(bytearray(seen["values"][key]), dtype=dtype)

    for number, row in enumerate(id_rows(3)):
        inner, _, normed = target.states(row["input_ids"])
        assert read(f"run_{number}_ids", torch.int64).tolist() == row["input_ids"]
        assert read(f"run_{number}_mask", torch.int64).tolist() == [1] * len(inner)
        for suffix, expected in (("hs", inner), ("lhs", normed)):
            states = read(f"run_{number}_{suffix}", torch.bfloat16).float().view_as(expected)
            torch.testing.assert_close(states, expected, atol=1e-2, rtol=1e-2)
    samples = json.loads(seen["values"]["run_result.json"])["samples"]
    assert [sample["resumed"] for sample in samples] == seen["resumed"]


def test_replicas_share_one_output(target, tmp_path):
    rows, output = id_rows(8), tmp_path / "out"
    flags = ["--input", write_rows(tmp_path / "rows.jsonl", rows), "--output", output]
    flags += ["--model-id", target.folder, "--device", "cpu", "--replicas", "2"]
    done = run_confined([sys.executable, "-m", "tgi_trtllm", "capture", *flags], tmp_path)
    assert done.returncode == 0, done.stderr[-4000:]
    record = json.loads((output / "result.json").read_text())
    del record["version"]
    record["samples"] = [Captured(**sample) for sample in record["samples"]]
    target.assert_samples(CaptureResult(**record), rows, "speculators", output)
