"""The in-process API on the work that the `fp8` part sends through HTTP."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import VOCAB_SIZE
from tgi_trtllm._bench.workload import Workload

_REQUESTS = 4096


def measure_offline(model: Path) -> Iterator[Figure]:
    import torch

    from tgi_trtllm import LLM, SamplingParams

    prompts = list(Workload(128, 128, requests=_REQUESTS, vocab_size=VOCAB_SIZE - 1).prompts(0))
    sampling = SamplingParams(max_tokens=128, ignore_eos=True, temperature=0)
    with LLM(model, random_weights=True, quantize="fp8", kv_cache_dtype="fp8") as llm:
        started = time.perf_counter()
        tokens = sum(len(result.token_ids) for result in llm.generate(prompts, sampling))
        rate = tokens / (time.perf_counter() - started)
    yield Figure("FP8, LLM.generate, 128/128", rate, "tokens/s", f"{_REQUESTS:,} prompts")
    yield Figure("GPU memory held after closing it", torch.cuda.memory_reserved() / 2**30, "GiB")
