"""What release 0.1.0 wrote still opens, through the commands that users run."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.llmapi.environment import calls
from tests.release import stored
from tests.release.stored import RELEASED, released
from tests.release.surface import paths_in
from tests.support.server import run_cli

MANIFEST = "tgi_trtllm_manifest.json"


def succeed(*arguments, env=None):
    result = run_cli(*arguments, env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("layout", stored.BATCHES)
def test_a_half_done_batch_resumes(tmp_path, layout):
    folder = shutil.copytree(RELEASED / "batch", tmp_path / "batch")
    _header, *lines, _torn = (folder / f"{layout}.out.jsonl.progress").read_text().split("\n")
    finished = [json.loads(line[1:]) for line in lines]
    asked = rows_of(folder / f"{layout}.jsonl")
    assert 2 < len(finished) < len(asked)

    arguments = (*stored.BATCHES[layout], *stored.batch_files(folder, layout))
    assert "5 done, 1 failed" in succeed(*arguments, env=stored.cached_model(tmp_path))

    rows = rows_of(folder / f"{layout}.out.jsonl")
    key = "prompt" if layout == "columns" else "custom_id"
    assert [row[key] for row in rows] == [row[key] for row in asked]
    for row, answer in zip(rows, finished, strict=False):
        assert {name: row[name] for name in answer} == answer
    assert paths_in(rows[-1]) >= paths_in(finished[0])


def test_a_half_done_capture_resumes(tmp_path):
    folder = shutil.copytree(RELEASED / "capture", tmp_path / "capture")
    samples = folder / "output" / "hidden_states"
    finished = {path: path.stat().st_mtime_ns for path in samples.iterdir()}
    assert len(finished) == 2

    succeed(*stored.CAPTURE, *stored.capture_files(folder), env=stored.cached_model(tmp_path))

    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    result = json.loads((folder / "output" / "result.json").read_bytes()) | {"output": ""}
    assert result.items() >= released("capture/result.json").items()
    for path in (folder / "all_hidden_states").iterdir():
        now = load_file(samples / path.name)
        for name, then in load_file(path).items():
            np.testing.assert_allclose(now[name], then, atol=1e-4)


@pytest.fixture
def machine(tmp_path):
    return stored.engine_machine(tmp_path)


@pytest.fixture
def engine(machine):
    cache = shutil.copytree(RELEASED / "cache", Path(machine["TGI_TRTLLM_CACHE"]))
    (manifest,) = (RELEASED / "cache").rglob(MANIFEST)
    folder = cache / manifest.parent.relative_to(RELEASED / "cache")
    (folder / "rank0.engine").write_text("an engine")
    return folder


def test_an_engines_manifest_is_read(machine, engine):
    shown = succeed("inspect", engine, env=machine)
    assert f"{stored.MODEL_ID} at {stored.COMMIT}" in shown
    assert "NVIDIA H100 80GB HBM3 (compute capability 9.0)" in shown
    assert "It can run here." in shown


def test_a_cached_engine_is_found_and_not_built_again(machine, engine):
    result = run_cli(*stored.SERVE_ENGINE, env=machine)
    assert f"Serving the engine in {engine}" in result.stdout + result.stderr
    assert not calls(machine, "build")


def test_a_folders_part_of_the_key_is_as_released(machine, tmp_path):
    """It holds the folder's path, so no stored file can stand for it."""
    folder = shutil.copytree(RELEASED / "model", tmp_path / "model").resolve()
    succeed("build-engine", "--model-id", folder, "--output", tmp_path / "engine", env=machine)
    weights = (folder / "model.safetensors").stat()
    files = {"model.safetensors": [weights.st_size, weights.st_mtime_ns]}
    text = json.dumps([str(folder), released("model/config.json"), files], sort_keys=True)
    manifest = json.loads((tmp_path / "engine" / MANIFEST).read_bytes())
    assert manifest["checkpoint_id"] == hashlib.sha256(text.encode()).hexdigest()


def test_bench_writes_what_a_reader_of_its_released_json_expects(synthetic_server):
    then = released("bench.json")
    now = json.loads(succeed("bench", synthetic_server.url, *stored.BENCH, "--json", "-"))
    assert paths_in(now) >= paths_in(then)
    assert now["version"] == then["version"]
    for new, old in zip(now["results"], then["results"], strict=True):
        assert new["workload"].items() >= old["workload"].items()
        for count in ("model", "requests", "input_tokens", "output_tokens"):
            assert new[count] == old[count]
