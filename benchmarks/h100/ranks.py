"""Rank 0's slice of Llama-3.1-70B's shape, which is as much of several GPUs as one can show.

The leader's code is the real one. Its followers only read its messages, and its collectives go to
an NCCL group of one. So the figures leave out all traffic between GPUs.
"""

import time
from collections.abc import Iterator
from contextlib import closing, nullcontext
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import CONFIG, save_model
from tgi_trtllm._bench.workload import Workload
from tgi_trtllm._contract import Request
from tgi_trtllm._options import BackendOptions

if TYPE_CHECKING:
    from tgi_trtllm._embedded.engine import Engine

LLAMA_70B = CONFIG | {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
OPTIONS = BackendOptions(random_weights=True, max_batch_size=256, max_batch_total_tokens=102_400)
LOADS = (1, 1024), (32, 1024), (256, 128)
"""Streams, and the length of their prompts."""
PROMPT_TOKENS = 4096
_STEPS = 30
_READ_MESSAGES = """
import sys
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[2]))
while connection.recv_bytes(): pass
"""
_ids = count(1)


def measure_slice(ranks: int, llama: Path) -> Iterator[Figure]:
    from tgi_trtllm._embedded.worker.ranks import processes

    with patch.object(processes, "_START", _READ_MESSAGES):
        followers = processes.Followers(ranks - 1)
    name, model = f"1 of {ranks} ranks", save_model(llama.parent / "70b", LLAMA_70B)
    with closing(followers), closing(_load(model, ranks, followers)) as engine:
        for streams, length in LOADS:
            ids = _start(engine, ranks, streams, length)
            _time_steps(engine)
            step, own = _time_steps(engine)
            with patch.object(followers, "send", lambda *_: None):
                silent, _ = _time_steps(engine)
            if (running := engine.stats.running) != streams:
                raise RuntimeError(f"{running} of {streams} streams were running")
            note = f"{silent:.2f} without messages to the followers"
            yield Figure(f"{name}, a step of {streams} after {length:,} tokens", step, "ms", note)
            yield Figure(f"{name}, the leader's own work in it", own, "ms")
            _stop(engine, ids)
        for _ in range(2):
            started = time.perf_counter()
            ids = _start(engine, ranks, 1, PROMPT_TOKENS)
            seconds = time.perf_counter() - started
            _stop(engine, ids)
        yield Figure(f"{name}, first token of {PROMPT_TOKENS:,}", 1000 * seconds, "ms")


def _load(model: Path, ranks: int, followers: Any) -> "Engine":
    from tgi_trtllm._embedded.config import resolve
    from tgi_trtllm._embedded.engine import Engine
    from tgi_trtllm._embedded.parallel import Parallel
    from tgi_trtllm._embedded.worker.ranks.group import abort, join
    from tgi_trtllm._embedded.worker.ranks.leader import Leader

    config = resolve(OPTIONS, LLAMA_70B)
    with TemporaryDirectory() as meeting_place:
        alone = join(0, config, Path(meeting_place))

    class Slice(Parallel):
        def all_gather(self, own: Any) -> tuple[Any, ...]:
            return alone.all_gather(own) * ranks

    group: Any = SimpleNamespace(
        followers=followers,
        parallel=Slice(0, ranks, alone.group, alone.device),
        explaining=nullcontext,
        close=lambda: abort(alone),
    )
    return Engine(Leader(group, model, config), config)


def _start(engine: "Engine", ranks: int, streams: int, length: int) -> list[int]:
    """Returns once each has a token. Other ranks' tokens would be zeros here, which are cheaper."""
    work = Workload(length, requests=streams, vocab_size=engine.limits.vocab_size // ranks)
    ids = [next(_ids) for _ in range(streams)]
    for id, prompt in zip(ids, work.prompts(0), strict=True):
        engine.add(Request(id, prompt, 8 * _STEPS, reuse_prefix=False))
    waiting = set(ids)
    while waiting:
        waiting -= {update.id for update in engine.step().as_updates() if update.tokens}
    return ids


def _stop(engine: "Engine", ids: list[int]) -> None:
    for id in ids:
        engine.cancel(id)
    while engine.busy:
        engine.step()


def _time_steps(engine: "Engine") -> tuple[float, float]:
    """A step's milliseconds, and those in which the leader does not wait for the GPU."""
    collect, waited = engine.worker.collect, 0.0

    def timed() -> Any:
        nonlocal waited
        waited -= time.perf_counter()
        output = collect()
        waited += time.perf_counter()
        return output

    with patch.object(engine.worker, "collect", timed):
        engine.step()
        started, waited = time.perf_counter(), 0.0
        for _ in range(_STEPS):
            engine.step()
        seconds = time.perf_counter() - started
    return 1000 * seconds / _STEPS, 1000 * (seconds - waited) / _STEPS
