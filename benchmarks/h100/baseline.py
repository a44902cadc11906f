"""transformers' `generate` on the same shape, in bfloat16, with no HTTP."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.h100.figure import Figure
from benchmarks.h100.model import VOCAB_SIZE


def measure_transformers(model_folder: Path) -> Iterator[Figure]:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        config = AutoConfig.from_pretrained(model_folder)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def rate(batch: int, new_tokens: int = 128, **options: str) -> float:
        prompts = torch.randint(VOCAB_SIZE, (batch, 128), device="cuda")
        torch.cuda.synchronize()
        started = time.perf_counter()
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            pad_token_id=0,
            **options,
        )
        torch.cuda.synchronize()
        return (output.numel() - prompts.numel()) / (time.perf_counter() - started)

    # Each shape of attention is planned on first use, so only a second run shows the steady rate.
    yield Figure("transformers, 512 x 128/128", max(rate(512) for _ in range(2)), "tokens/s")
    # A static cache makes `generate` compile the decoding step.
    compiled = max(rate(1, cache_implementation="static") for _ in range(3))
    yield Figure("transformers, compiled, one stream, 128/128", compiled, "tokens/s")
