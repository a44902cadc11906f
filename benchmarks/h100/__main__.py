"""The embedded engine on one GPU, with Llama-3.1-8B's shape beside transformers, and with others.

    .venv/bin/python -m benchmarks.h100 [PART ...] [--output FOLDER]

A part takes up to three minutes on an H100. Nothing is downloaded.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.h100 import (
    adapters,
    baseline,
    batch_sizes,
    capture,
    families,
    host_cache,
    images,
    loads,
    offline,
    other_architectures,
    ranks,
    served,
    small_gpu,
    speculation,
)
from benchmarks.h100.figure import Figure
from benchmarks.h100.model import save_model
from benchmarks.h100.shapes import SHAPES

PARTS: dict[str, Callable[..., Iterator[Figure]]] = {
    "transformers": baseline.measure_transformers,
    "bf16": served.measure_bf16,
    "fp8": served.measure_fp8,
    "bf16-loads": partial(loads.measure_loads, "bf16"),
    "fp8-loads": partial(loads.measure_loads, "FP8"),
    "conversations": loads.measure_conversations,
    "curve": served.measure_curve,
    "offline": offline.measure_offline,
    "speculation": speculation.measure_step_cost,
    "back-off": speculation.measure_backing_off,
    "adapters": adapters.measure_adapters,
    "host-cache": host_cache.measure_host_cache,
    "images": images.measure_images,
    "capture": capture.measure_capture,
    "other-architectures": other_architectures.measure_other_architectures,
    "batch-sizes": batch_sizes.measure_batch_sizes,
    "small-gpu": small_gpu.measure_small_gpu,
    **{f"{count}-ranks": partial(ranks.measure_slice, count) for count in (4, 8)},
    **{name: partial(families.measure_family, name) for name in SHAPES},
}


def run_part(name: str, model: Path, output: Path) -> list[Figure]:
    kernels = model.parent / "kernels"
    os.environ["TRITON_CACHE_DIR"] = os.environ["CUDA_CACHE_PATH"] = str(kernels)
    if name in ("bf16", "fp8", *SHAPES):  # These time a cold start.
        shutil.rmtree(kernels, ignore_errors=True)
    arguments = (model, output / "latency-throughput.png") if name == "curve" else (model,)
    figures = []
    for figure in PARTS[name](*arguments):
        print(figure, flush=True)
        figures.append(figure)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--output", type=Path, default=Path("build/h100"))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    options.output.mkdir(parents=True, exist_ok=True)
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"], check=True)

    figures: list[Figure] = []
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch) / "model")
        for name in options.parts or PARTS:
            # A process for each part, which hands the GPU back empty.
            with ProcessPoolExecutor(1, get_context("fork")) as process:
                part = process.submit(run_part, name, model, options.output)
            if error := part.exception():
                traceback.print_exception(error)
                failed.append(name)
                continue
            figures += part.result()
            report = json.dumps([figure._asdict() for figure in figures], indent=1)
            (options.output / "figures.json").write_text(report)
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
