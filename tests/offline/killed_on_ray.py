"""Kills a job that started a Ray cluster, and prints what outlives it. It needs a namespace."""

import contextlib
import subprocess
import time
from pathlib import Path

import psutil

from tests.offline.jobs import command, journal_lines, numbered_rows, write_jsonl

GRACE_SECONDS = 30


def running(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(" ".join(process.cmdline())[:200])
    return found


def main():
    source, target = write_jsonl(Path("in.jsonl"), numbered_rows(3000)), Path("out.jsonl")
    flags = ("--replicas", 1, "--max-batch-size", 4, "--synthetic-step-seconds", 0.01)
    job = subprocess.Popen(command(source, target, *flags), stdout=subprocess.DEVNULL)
    while journal_lines(target) < 2:
        assert job.poll() is None
        time.sleep(0.1)
    started = psutil.Process(job.pid).children(recursive=True)
    assert any("raylet" in line for line in running(started))
    job.kill()
    job.wait()
    deadline = time.monotonic() + GRACE_SECONDS
    while (left := running(started)) and time.monotonic() < deadline:
        time.sleep(0.2)
    print(*left, sep="\n", end="")


if __name__ == "__main__":
    main()
