"""Kills, edits of the input and a full disk, in a seeded order. Status 0 means a right output."""

import random
import resource
import subprocess
import time

import pytest

from tests.offline.jobs import command, journal_lines, read_jsonl, write_jsonl
from tests.support.server import environment

ROWS = 1200
PACE = ("--max-tokens", 6, "--max-batch-size", 64, "--synthetic-step-seconds", 0.005)
MISHAPS = ("kill", "full disk", "edit", "edit and kill", "edit and restore", "edit in between")


def edited(rows, draw):
    at = draw.randrange(len(rows) // 2, len(rows))
    edits = [
        rows[::-1],
        rows[1:],
        rows[:at],
        [*rows, {"prompt": "999999"}],
        [*rows[:at], {"prompt": "888888"}, *rows[at + 1 :]],
    ]
    return draw.choice(edits)


class Job:
    """The synthetic backend repeats the prompt, so an answer shows which row it came from."""

    def __init__(self, folder):
        self.rows = [{"prompt": f"{number:06}", "padding": "x" * 50} for number in range(ROWS)]
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.journal = folder / "out.jsonl.progress"
        self.save(self.rows)

    def save(self, rows):
        """In place, so that an open file changes under its reader."""
        write_jsonl(self.source, rows)

    def start(self, file_bytes=resource.RLIM_INFINITY):
        return subprocess.Popen(
            command(self.source, self.target, *PACE),
            env=environment(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes)),
        )

    def await_answers(self, process, count):
        wanted = journal_lines(self.target) + count
        while process.poll() is None and journal_lines(self.target) < wanted:
            time.sleep(0.002)

    def check(self, process, rows):
        """Gives the log, and clears a finished job away."""
        log = process.communicate()[1]
        assert "Traceback" not in log, log
        # A kill may come between the output's last byte and the exit.
        if process.returncode == 0 or self.target.exists():
            found = [(row["prompt"], row["generated_text"]) for row in read_jsonl(self.target)]
            assert found == [(row["prompt"], row["prompt"]) for row in rows]
            self.target.unlink()
        return log


@pytest.mark.parametrize("seed", range(3))
def test_status_0_means_each_row_once_with_its_own_answer(tmp_path, seed):
    draw, job = random.Random(seed), Job(tmp_path)
    for mishap in draw.sample(MISHAPS, len(MISHAPS)):
        job.save(job.rows)
        if mishap == "full disk":
            used = job.journal.stat().st_size if job.journal.exists() else 0
            job.check(job.start(used + draw.randrange(20_000)), job.rows)
        elif mishap == "edit in between":
            job.save(other := edited(job.rows, draw))
            job.check(job.start(), other)
        else:
            process = job.start()
            job.await_answers(process, draw.randrange(2, 100))
            if "edit" in mishap:
                job.save(edited(job.rows, draw))
                job.await_answers(process, draw.randrange(300))
            if "restore" in mishap:
                job.save(job.rows)
            if "kill" in mishap:
                process.kill()
            job.check(process, job.rows)

    job.save(job.rows)
    kept = max(journal_lines(job.target) - 1, 0)
    log = job.check(process := job.start(), job.rows)
    assert process.returncode == 0, log
    assert (f"Resuming after {kept} of" in log) == bool(kept)


def test_an_input_that_is_saved_during_a_run_and_then_restored(tmp_path):
    job = Job(tmp_path)
    job.await_answers(process := job.start(), 2)
    job.save(job.rows[::-1])
    assert "Restore the file" in job.check(process, job.rows)
    assert process.returncode == 1

    job.save(job.rows)
    assert "Resuming after" in job.check(process := job.start(), job.rows)
    assert process.returncode == 0
