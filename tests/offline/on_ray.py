"""What test_ray.py runs in a network namespace. It leaves its findings in the current folder."""

import contextlib
import os
import pickle
import signal
import subprocess
import time
from pathlib import Path
from unittest import mock

import psutil
import ray

from tests.offline.examples import blocks
from tests.offline.jobs import command, journal_lines
from tests.support.models import model_folder
from tgi_trtllm._batch import ray_stages
from tgi_trtllm._jobs.cluster import Replication
from tgi_trtllm._jobs.replicas import open_runner
from tgi_trtllm._offline.runner import in_order
from tgi_trtllm._options import RuntimeOptions
from tgi_trtllm.ray_data import ProcessorConfig, build_processor


def actors(title):
    """Those of this cluster, all of which descend from this process."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            name = "".join(process.cmdline()[:1])
            if name.startswith("ray::") and title in name:
                found.append(process)
    return found


class DoomedEngine(ray_stages.EngineActor):
    """The first to answer a second batch is killed before it hands that batch over.

    The driver cannot time a kill: on two CPUs, its first row may come after the last is answered.
    """

    folder = Path.cwd()
    answered = 0

    def __init__(self, options):
        (self.folder / f"engine-{os.getpid()}").touch()
        super().__init__(options)

    async def __call__(self, batch):
        async for table in super().__call__(batch):
            self.answered += 1
            if self.answered == 2:
                with contextlib.suppress(FileExistsError):
                    (self.folder / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
            yield table


def real_model_with_a_kill():
    config = ProcessorConfig(
        model_source=model_folder(),
        engine_kwargs={"device": "cpu", "max_total_tokens": 512},
        concurrency=2,
        batch_size=2,
        max_concurrent_batches=2,
    )
    rows = pickle.loads(Path("rows.pickle").read_bytes())
    processor = build_processor(config, preprocess=lambda row: rows[row["id"]])
    with mock.patch.object(ray_stages, "EngineActor", DoomedEngine):
        return [dict(row) for row in processor(ray.data.range(len(rows))).iter_rows()]


def replicas_with_a_kill(address):
    target = Path("out.jsonl")
    flags = ["--max-batch-size", 64, "--synthetic-step-seconds", 0.01]
    flags += ["--replicas", 2, "--ray-address", address]
    with Path("batch.log").open("w") as log:
        process = subprocess.Popen(command("in.jsonl", target, *flags), stdout=log, stderr=log)
    while journal_lines(target) < 100 and process.poll() is None:
        time.sleep(0.01)
    replicas = actors("EngineReplica")
    for replica in replicas[:1]:
        replica.kill()
    return {"status": process.wait(), "actors": len(replicas)}


def the_example():
    (example,) = [block for block in blocks("python") if "import ray" in block]
    example = example.replace("engine_kwargs={", 'engine_kwargs={"backend": "synthetic", ')
    found = []
    exec(example, {"print": found.extend})
    return found


class DeviceReport:
    """A runner that answers each task with the GPUs that it saw when it was made."""

    capacity = 1

    def __init__(self, options):
        self._devices, self._keys = os.environ.get("CUDA_VISIBLE_DEVICES"), []

    def submit(self, tasks):
        self._keys += [key for key, _ in tasks]

    def collect(self):
        keys, self._keys = self._keys, []
        return [(key, self._devices) for key in keys]

    def close(self):
        pass


def devices_of_replicas(address):
    options = RuntimeOptions.of("any", backend="llmapi", num_shard=2)
    with open_runner(options, Replication(2, address), DeviceReport) as runner:
        return {devices for run in in_order(runner, enumerate(range(20))) for _, devices in run}


def main():
    # The GPUs are only declared, which is all that Ray's placement looks at.
    context = ray.init(
        "local", num_cpus=2, num_gpus=4, include_dashboard=False, object_store_memory=200 << 20
    )
    address = context.address_info["gcs_address"]
    found = {
        "example": the_example(),
        "data": real_model_with_a_kill(),
        "replicas": replicas_with_a_kill(address),
        "devices": devices_of_replicas(address),
    }
    Path("found.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main()
