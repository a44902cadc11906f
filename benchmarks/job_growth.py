"""How the time and memory of `batch` and `capture` grow with the rows, in steps of ten.

The models cost almost nothing, so this measures reading, bookkeeping and writing:

    python -m benchmarks.job_growth
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.offline.jobs import command, numbered_rows, write_jsonl
from tests.release.stored import RELEASED
from tests.support.server import COMMAND, environment


def cost(arguments: list[str]) -> str:
    """Of the whole command, start-up included. CPU time, as other work would blur the clock's."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(arguments, env=environment(), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def batch(folder: Path, count: int, suffix: str) -> str:
    source = write_jsonl(folder / "rows.jsonl", numbered_rows(count))
    if suffix != "jsonl":
        # A job's output is a valid input, and this process stays small: a child inherits its peak.
        converted = folder / f"rows.{suffix}"
        cost(command(source, converted))
        source = converted
    return cost(command(source, folder / f"answers.{suffix}"))


def capture(folder: Path, count: int) -> str:
    rows = ({"input_ids": [1 + number % 5] * 16} for number in range(count))
    files = ["--input", write_jsonl(folder / "rows.jsonl", rows), "--output", folder / "states"]
    model = ["--model-id", RELEASED / "model", "--device", "cpu", "--layers", 1]
    return cost([*COMMAND, *map(str, ["capture", *model, *files])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=30_000, help="for capture, a tenth of it")
    usual = parser.parse_args().rows
    jobs = {
        "`batch`, JSONL": (lambda folder, count: batch(folder, count, "jsonl"), usual),
        "`batch`, CSV": (lambda folder, count: batch(folder, count, "csv"), usual),
        "`batch`, Parquet": (lambda folder, count: batch(folder, count, "parquet"), usual),
        "`capture`": (capture, usual // 10),
    }
    with tempfile.TemporaryDirectory() as folder:
        batch(Path(folder), 1, "jsonl")  # A model's first job also fills the caches.
    print("| Job | Few rows | Usual | Ten times that |\n| --- | --- | --- | --- |")
    for name, (run, rows) in jobs.items():
        cells = []
        for count in (rows // 10, rows, rows * 10):
            with tempfile.TemporaryDirectory() as folder:
                cells.append(f"{count:,}: {run(Path(folder), count)}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
