"""What FP8 costs in perplexity, through the engine's own PyTorch reference on the CPU.

    .venv/bin/python -m benchmarks.fp8_perplexity [--text FILE]

The default text is the prose of Python's language reference, which comes with the interpreter.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

from tokenizers import Tokenizer

from tests.support.models import model_folder
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.weights.formats.fp8 import Fp8Linear
from tgi_trtllm._options import BackendOptions


def perplexity(folder: Path, windows: list[list[int]], options: BackendOptions) -> float:
    engine = Engine.load(folder, options)
    for id, window in enumerate(windows):
        engine.add(Request(id, window, 1, prompt_logprobs=True))
    logprobs: list[float] = []
    while engine.busy:
        for update in engine.step().updates:
            scored = update.prefill.logprobs if update.prefill else []
            logprobs += [token.logprob for token in scored if token.logprob is not None]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=12)
    parser.add_argument("--window-tokens", type=int, default=512)
    options = parser.parse_args()

    folder = model_folder(options.model_id)
    prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    text = options.text.read_text() if options.text else prose
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    stride = len(ids) // options.windows
    windows = [ids[index * stride :][: options.window_tokens] for index in range(options.windows)]

    exact = perplexity(folder, windows, BackendOptions(device="cpu"))
    print(f"{options.model_id}, {sum(map(len, windows))} tokens\n{'float32':52}{exact:8.3f}")

    def report(name: str, kv_cache_dtype: str | None) -> None:
        fp8 = BackendOptions(device="cpu", quantize="fp8", kv_cache_dtype=kv_cache_dtype)
        value = perplexity(folder, windows, fp8)
        print(f"{name:52}{value:8.3f} {value / exact - 1:+.2%}", flush=True)

    report("FP8 weights, activations and cache", "fp8")
    # Only a long context's later queries are rounded. This rounds every one.
    with patch.object(AttentionParams, "rounded_from", 0):
        report("The same and queries, as in long contexts", "fp8")
    report("FP8 weights and activations", None)
    # A small step leaves its activations unrounded. This applies that to every step.
    with patch.object(Fp8Linear, "rounds", lambda *_: False):
        report("FP8 weights and cache, as in small steps", "fp8")


if __name__ == "__main__":
    main()
