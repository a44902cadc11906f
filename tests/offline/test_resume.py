import contextlib
import errno
import signal
import subprocess
import time
import tracemalloc

import pytest

from tests.executor.stand_in import echo_engine, set_fault, stand_in_environment
from tests.offline.jobs import (
    assert_each_row_once,
    command,
    journal_lines,
    numbered_rows,
    read_jsonl,
    run_job,
    write_jsonl,
)
from tests.support.models import model_folder
from tests.support.server import environment
from tgi_trtllm import UserError
from tgi_trtllm._batch import job
from tgi_trtllm._batch.journal import Journal
from tgi_trtllm._jobs import job as runner
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._options import RuntimeOptions

ROWS = 3000
SLOW = ("--max-tokens", 3, "--max-batch-size", 4, "--synthetic-step-seconds", 0.01)


@contextlib.contextmanager
def under_way(source, target, flags=SLOW, env=None):
    """A slow job that has added rows to the journal."""
    before = journal_lines(target)
    process = subprocess.Popen(
        command(source, target, *flags),
        env=environment(env),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with process:
        try:
            while journal_lines(target) < before + 10:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.02)
            yield process
        finally:
            process.kill()


def test_a_killed_job_resumes_with_each_row_once(tmp_path):
    source, target = write_jsonl(tmp_path / "in.jsonl", numbered_rows(ROWS)), tmp_path / "out.jsonl"
    journal = tmp_path / "out.jsonl.progress"
    with under_way(source, target), pytest.raises(UserError, match="Another job"):
        run_job(source, target)
    assert not target.exists()
    # The mark shows that a finished row is not run again; the tail is a write that was cut short.
    marked = journal.read_bytes().replace(b'"reasoning": null', b'"reasoning": "kept"', 1)
    journal.write_bytes(marked + b'+{"generated_te')

    with under_way(source, target) as process:
        process.send_signal(signal.SIGINT)
        log = process.stderr.read()
        assert process.wait() == 130
    assert "Resuming after" in log
    assert "Traceback" not in log

    with pytest.raises(UserError, match="differs in the sampling parameters, --chat"):
        run_job(source, target, temperature=0, chat=True)
    other = write_jsonl(tmp_path / "other.jsonl", numbered_rows(ROWS + 1))
    with pytest.raises(UserError, match="differs in the input file"):
        run_job(other, target)

    assert run_job(source, target).done == ROWS
    assert_each_row_once(target, ROWS)
    assert read_jsonl(target)[0]["reasoning"] == "kept"
    assert not journal.exists()


@pytest.mark.parametrize(
    ("fault", "cause"), [("fail", "keeps failing"), ("hang", "--watchdog-timeout")]
)
def test_a_dying_backend_fails_the_job_and_no_row(tmp_path, fault, cause):
    source, target = write_jsonl(tmp_path / "in.jsonl", numbered_rows(ROWS)), tmp_path / "out.jsonl"
    engine = echo_engine(tmp_path / "engine", step_seconds=0.01)
    flags = ("--model-id", engine, "--backend", "executor", "--max-batch-size", 4)
    flags += ("--watchdog-timeout", 3) if fault == "hang" else ()
    with under_way(source, target, flags, stand_in_environment()) as process:
        set_fault(engine, fault)
        assert "the same command resumes" in (log := process.stderr.read())
        assert cause in log
        assert process.wait() == 1
    _header, *answers = (tmp_path / "out.jsonl.progress").read_text().splitlines()
    assert {answer[0] for answer in answers} == {"+"}


def test_a_full_disk_keeps_the_answers_and_says_how_to_resume(tmp_path, monkeypatch):
    def write(path, rows):
        raise OSError(errno.ENOSPC, "No space left on device")

    source, target = write_jsonl(tmp_path / "in.jsonl", numbered_rows(3)), tmp_path / "out.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(job.jsonl, "write", write)
        with pytest.raises(UserError, match=r"No space.*the command without --overwrite resumes"):
            run_job(source, target, overwrite=True)
    monkeypatch.delattr(runner, "open_runner")
    run_job(source, target)
    assert_each_row_once(target, 3)


def test_a_journal_of_another_version_is_refused_unless_overwritten(tmp_path):
    path = tmp_path / "out.progress"
    path.write_text('{"version": 3}\n+{}\n')
    with pytest.raises(UserError, match="has format 3, and this release reads 1 to 2"):
        Journal(path, {}, afresh=False)
    with contextlib.closing(Journal(path, {}, afresh=True)) as journal:
        journal.append([(b"row", False, '{"a": 1}')])
        assert list(journal.answers()) == [{"a": 1}]


def test_memory_stays_flat_at_ten_times_the_rows(tmp_path, monkeypatch):
    options = RuntimeOptions.of(model_folder(), backend="synthetic", max_batch_size=8)
    answer = runner._compute

    def answer_and_measure(*arguments):
        tracemalloc.start()  # Only now: loading the tokenizer takes more than any of these jobs.
        answer(*arguments)

    def peak(count):
        rows = ({"prompt": "a", "padding": "x" * 2000} for _ in range(count))
        source = write_jsonl(tmp_path / "in.jsonl", rows)
        try:
            work = job.BatchJob(source, tmp_path / "out.csv", {"max_tokens": 1}, False, None, True)
            assert job.run(work, options, Replication()).done == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(runner, "_compute", answer_and_measure)
    assert peak(600) * 2 > peak(6000)
