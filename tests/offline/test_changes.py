"""A half-done batch resumes only under everything that shaped its answers."""

import json
import os
import shutil
from unittest import mock

import pytest
from safetensors.numpy import load_file, save_file

from tests.offline.jobs import read_jsonl, run_job, write_jsonl
from tests.release.stored import RELEASED
from tgi_trtllm import UserError
from tgi_trtllm._batch import job
from tgi_trtllm._batch.retries import RetryingRunner
from tgi_trtllm._model import hub
from tgi_trtllm._options import RuntimeOptions


class Scene:
    def __init__(self, folder):
        self.model = shutil.copytree(RELEASED / "model", folder / "model")
        self.template = folder / "template.jinja"
        self.template.write_text("{{ messages[0].content }}")
        self.source = write_jsonl(folder / "in.jsonl", [{"prompt": "one"}, {"prompt": "two"}])
        self.target, self.journal = folder / "out.jsonl", folder / "out.jsonl.progress"
        self.options = {"backend": "embedded", "device": "cpu", "chat_template": self.template}

    def run(self, **options):
        options = RuntimeOptions.of(self.model, **self.options | options)
        return run_job(self.source, self.target, options=options, chat=True)

    def run_half(self):
        """Leaves one answer, with a mark that shows whether it is kept."""
        interrupted = mock.patch.object(job.jsonl, "write", side_effect=KeyboardInterrupt)
        with interrupted, pytest.raises(KeyboardInterrupt):
            self.run()
        header, first, _second = self.journal.read_text().splitlines(keepends=True)
        self.journal.write_text(header + first.replace('"reasoning": null', '"reasoning": "kept"'))

    def edit_json(self, name, **changes):
        path = self.model / name
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.fixture
def half_done(scene):
    scene.run_half()
    return scene


def other_weights(scene):
    """With the same name, size and time, as `cp -p` and `rsync` can leave them."""
    path = scene.model / "model.safetensors"
    before = path.stat()
    tensors = {name: -tensor for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


EDITS = {
    "the weights": other_weights,
    "config.json": lambda scene: scene.edit_json("config.json", rms_norm_eps=0.5),
    "generation_config.json": lambda scene: scene.edit_json("generation_config.json", top_k=2),
    "the tokenizer": lambda scene: scene.edit_json(
        "tokenizer.json", normalizer={"type": "Lowercase"}
    ),
    "the chat template": lambda scene: scene.template.write_text("say {{ messages[0].content }}"),
    "the image processor's files": lambda scene: (
        scene.model / "preprocessor_config.json"
    ).write_text('{"max_pixels": 4096}'),
    "--dtype": lambda scene: scene.options.update(dtype="bfloat16"),
    "--kv-cache-dtype": lambda scene: scene.options.update(kv_cache_dtype="fp8"),
    "--quantize": lambda scene: scene.options.update(quantize="fp8"),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_change_is_refused_by_name(half_done, name):
    before = half_done.journal.read_bytes()
    EDITS[name](half_done)
    with pytest.raises(UserError, match=rf"differs in {name}[. ]"):
        half_done.run()
    assert half_done.journal.read_bytes() == before
    assert not half_done.target.exists()


def test_a_branch_that_moved_is_refused(scene, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository = tmp_path / "hub" / "models--team--small"
    for commit in ("a" * 40, "b" * 40):
        shutil.copytree(scene.model, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    scene.model = "team/small"

    (repository / "refs" / "main").write_text("a" * 40)
    scene.run_half()
    (repository / "refs" / "main").write_text("b" * 40)
    hub._listings.clear()  # A process looks a branch up once, and resuming takes a new one.
    with pytest.raises(UserError, match=f'differs in the weights .* "commit {"a" * 40}"'):
        scene.run()


def test_a_job_may_move_and_change_its_sizes(half_done, tmp_path):
    half_done.model = shutil.move(half_done.model, tmp_path / "moved")
    half_done.source.write_text(half_done.source.read_text(), encoding="utf-16", newline="\r\n")
    assert half_done.run(max_batch_size=1).done == 2
    assert [row["reasoning"] for row in read_jsonl(half_done.target)] == ["kept", None]


def test_weights_that_change_before_they_are_loaded_answer_no_row(scene, monkeypatch):
    def load(options):
        other_weights(scene)
        return RetryingRunner(options)

    monkeypatch.setattr(job._BatchJob, "make_runner", staticmethod(load))
    with pytest.raises(UserError, match="loaded differs in the weights"):
        scene.run()
    assert not scene.journal.exists()
