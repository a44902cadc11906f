"""How busy a Ray actor keeps its engine, beside `LLM.generate` on the same rows in the same run.

The synthetic backend is paced like a GPU: a step takes a fixed time, however few sequences it has.
So busy = tokens x step time / (batch size x elapsed time), from the first row handed to the engine
to the last answer. Starting the cluster and loading the model are left out.

Ray probes cloud metadata addresses, so this runs itself in a loopback-only network namespace:

    python -m benchmarks.ray_actor
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.offline.namespace import run_confined
from tests.support.models import model_folder
from tgi_trtllm import LLM
from tgi_trtllm._batch.rows import RowTasks
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._jobs.replicas import open_runner
from tgi_trtllm._offline.runner import in_order
from tgi_trtllm._options import RuntimeOptions


def make_rows(count):
    """Answers of 32 to 512 tokens, most of them short, so that every batch has stragglers."""
    draw = random.Random(0)
    lengths = (round(32 * 16 ** draw.random()) for _ in range(count))
    return [
        {"prompt": f"Row {number}: " + "word " * 100, "sampling_params": {"max_tokens": length}}
        for number, length in enumerate(lengths)
    ]


def in_process(rows, options):
    with LLM(model_folder(), **options) as llm:
        started = time.monotonic()
        results = llm.generate([r["prompt"] for r in rows], [r["sampling_params"] for r in rows])
        return sum(len(result.token_ids) for result in results), time.monotonic() - started


def on_ray_data(rows, options):
    import ray

    from tgi_trtllm._batch import ray_stages
    from tgi_trtllm.ray_data import ProcessorConfig, build_processor

    log = Path("times").absolute()

    class TimedEngine(ray_stages.EngineActor):
        async def __call__(self, batch):
            started = time.monotonic()
            async for answered in super().__call__(batch):
                with log.open("a") as file:
                    print(started, time.monotonic(), file=file)
                yield answered

    ray_stages.EngineActor = TimedEngine
    config = ProcessorConfig(model_source=model_folder(), engine_kwargs=options)
    keep = lambda row: {"tokens": row["num_generated_tokens"]}  # noqa: E731
    answered = build_processor(config, postprocess=keep)(ray.data.from_items(rows))
    tokens = sum(row["tokens"] for row in answered.iter_rows())
    times = [float(each) for each in log.read_text().split()]
    return tokens, max(times) - min(times)


def on_a_replica(rows, options):
    tasks = RowTasks({})
    with open_runner(
        RuntimeOptions.of(model_folder(), **options), Replication(1, "auto")
    ) as runner:
        started = time.monotonic()
        runs = in_order(runner, ((None, tasks.task(row)) for row in rows))
        tokens = sum(len(result.token_ids) for run in runs for _, result in run)
        return tokens, time.monotonic() - started


def measure(arguments):
    import ray

    ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=500 << 20)
    rows = make_rows(arguments.rows)
    options = {
        "backend": "synthetic",
        "max_batch_size": arguments.batch_size,
        "synthetic_step_seconds": arguments.step_seconds,
    }
    baseline = None
    for name, run in [
        ("LLM.generate", in_process),
        ("Ray Data actor", on_ray_data),
        ("batch replica", on_a_replica),
        ("LLM.generate again", in_process),
    ]:
        tokens, seconds = run(rows, options)
        busy = tokens * arguments.step_seconds / (arguments.batch_size * seconds)
        baseline = baseline or busy
        print(
            f"{name:20} {tokens:,} tokens in {seconds:5.1f} s, {tokens / seconds:7,.0f} a second, "
            f"{busy:6.1%} busy, {busy / baseline:6.1%} of the first",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=8000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--step-seconds", type=float, default=0.01)
    parser.add_argument("--confined", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.confined:
        return measure(arguments)
    model_folder()  # Downloads, which the namespace cannot.
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, *sys.argv[1:], "--confined"]
        ran = run_confined(command, folder, timeout=1800)
    print(ran.stdout, end="")
    sys.exit(ran.stderr if ran.returncode else 0)


if __name__ == "__main__":
    main()
