"""Runs `batch` on the synthetic backend, which answers with the prompt's own tokens."""

import json

from tests.support.models import model_folder
from tests.support.server import COMMAND
from tgi_trtllm._batch import job
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._options import RuntimeOptions


def command(source, target, *flags):
    model = ["--model-id", model_folder(), "--backend", "synthetic"]
    return [*COMMAND, *map(str, ["batch", *model, "-i", source, "-o", target, *flags])]


def run_job(source, target, *, chat=False, overwrite=False, options=None, **defaults):
    work = job.BatchJob(source, target, {"max_tokens": 3} | defaults, chat, None, overwrite)
    options = options or RuntimeOptions.of(model_folder(), backend="synthetic")
    return job.run(work, options, Replication())


def write_jsonl(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def read_jsonl(path):
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def numbered_rows(count):
    """Digits are single tokens, so each answer starts with its row's number. Lengths vary."""
    for number in range(count):
        params = {"max_tokens": 6 + number * 7 % 10}
        yield {"id": number, "prompt": f"{number:06}", "sampling_params": params}


def assert_each_row_once(path, count):
    found = [(row["id"], row["generated_text"][:6]) for row in read_jsonl(path)]
    assert found == [(number, f"{number:06}") for number in range(count)]


def journal_lines(target):
    journal = target.with_name(target.name + ".progress")
    return journal.read_bytes().count(b"\n") if journal.exists() else 0
