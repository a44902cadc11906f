"""Capturing hidden states beside plain prefill.

Capture does all but touch a disk: states go to the host, and writer threads serialise them to the
null device.
"""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import VOCAB_SIZE

_ROWS, _LENGTH, _LAYERS = 64, 1024, 32


def measure_capture(model: Path) -> Iterator[Figure]:
    from tgi_trtllm._backends.embedded.capture import EmbeddedReader
    from tgi_trtllm._capture.formats import write_sample
    from tgi_trtllm._capture.readers import StateReader
    from tgi_trtllm._capture.rows import TokenizedRow
    from tgi_trtllm._capture.spec import Spec, choose_layers
    from tgi_trtllm._capture.stores.folder import Folder
    from tgi_trtllm._capture.watchdog import WatchedReader
    from tgi_trtllm._capture.worker import capture_rows
    from tgi_trtllm._contract import Request
    from tgi_trtllm._embedded.engine import Engine
    from tgi_trtllm._options import BackendOptions

    class Nowhere(Folder):
        def put(self, sample):
            with Path(os.devnull).open("wb") as file:
                write_sample(self._spec, sample, file)

    options = BackendOptions(random_weights=True, cuda_graphs=False, max_batch_total_tokens=32_768)
    prompts = np.random.default_rng(0).integers(VOCAB_SIZE, size=(_ROWS, _LENGTH))
    spec = Spec("", "speculators", choose_layers(None, _LAYERS), final_layer=True, depth=_LAYERS)
    engine, source = (
        Engine.load(model, options),
        StateReader(
            WatchedReader(lambda: EmbeddedReader.load(model, options, spec.kept_layers), 60)
        ),
    )

    def prefill() -> int:
        for id, prompt in enumerate(prompts):
            engine.add(Request(id, prompt.tolist(), 1, reuse_prefix=False))
        while engine.busy:
            engine.step()
        return prompts.size

    def capture() -> int:
        rows = [TokenizedRow(number, ids, np.ones_like(ids)) for number, ids in enumerate(prompts)]
        return sum(sample.tokens for sample in capture_rows(source, Nowhere(spec), rows))

    plain, captured = _rate(prefill), _rate(capture)
    source.close()
    work = f"{_ROWS} x {_LENGTH:,} tokens"
    yield Figure(f"bf16, prefill of {work}", plain, "tokens/s")
    yield Figure(
        f"bf16, capture of {work}", captured, "tokens/s", f"{captured / plain:.0%} of that"
    )


def _rate(run: Callable[[], int]) -> float:
    """The median of three runs, of which the first also warms up."""
    rates = []
    for _ in range(3):
        started = time.perf_counter()
        rates.append(run() / (time.perf_counter() - started))
    return median(rates)
