"""What FP8 costs in perplexity, through the engine's own PyTorch reference on the CPU.

    .venv/bin/python -m benchmarks.fp8_perplexity [--text FILE]

The default text is the prose of Python's language reference, which comes with the interpreter.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from tests.embedded.block_fp8 import round_blocks
from tests.embedded.checkpoints import edit_config
from tests.support.models import model_folder
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.engine import Engine
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.matmul import reference
from tgi_trtllm._embedded.weights.checkpoint import Checkpoint
from tgi_trtllm._embedded.weights.formats.fp8 import Fp8Linear
from tgi_trtllm._options import BackendOptions

_BLOCK = 128


def score(folder: Path, windows: list[list[int]], **options: Any) -> Tensor:
    """Each token's log probability."""
    engine = Engine.load(folder, BackendOptions(device="cpu", **options))
    for id, window in enumerate(windows):
        engine.add(Request(id, window, 1, prompt_logprobs=True))
    logprobs: dict[int, list[float]] = {id: [] for id in range(len(windows))}
    while engine.busy:
        for update in engine.step().updates:
            scored = update.prefill.logprobs if update.prefill else []
            logprobs[update.id] += [token.logprob for token in scored if token.logprob is not None]
    return torch.cat([torch.tensor(one, dtype=torch.float64) for one in logprobs.values()])


def save_in_blocks(source: Path, target: Path) -> None:
    """As DeepSeek and Qwen publish theirs."""
    tensors = dict(Checkpoint(source))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        values, scales, _ = round_blocks(tensors[name].float(), (_BLOCK, _BLOCK))
        tensors |= {name: values, f"{name}_scale_inv": scales}
    save_file(tensors, target / "model.safetensors")
    (target / "config.json").write_bytes((source / "config.json").read_bytes())
    declared = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
    edit_config(target, quantization_config=declared)


def round_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    """Stands in for `quantize_rows`, with a scale for every 128 of a token's activations."""
    return round_blocks(x.float(), (1, _BLOCK))[2], torch.ones(len(x))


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

    exact = score(folder, windows)
    perplexity = (-exact.mean()).exp()
    print(f"{options.model_id}, {sum(map(len, windows))} tokens")
    print(f"{'':52}perplexity, its change and standard error, mean error of a log probability")
    print(f"{'float32':52}{perplexity:8.3f}")

    def report(name: str, folder: Path, **flags: Any) -> None:
        errors = exact - score(folder, windows, **{"quantize": "fp8"} | flags)
        ratio, noise = errors.mean().exp(), errors.std() / len(errors) ** 0.5
        figures = f"{perplexity * ratio:8.3f} {ratio - 1:+.2%} {noise:.2%}"
        print(f"{name:52}{figures} {errors.abs().mean():.4f}", flush=True)

    with TemporaryDirectory() as scratch:
        save_in_blocks(folder, blocks := Path(scratch))
        report("Block-FP8 weights", blocks, quantize=None)
        report("The same and activations, a scale for each token", blocks)
        with patch.object(reference, "quantize_rows", round_groups):
            report("The same and activations, a scale for every 128", blocks)

    report("FP8 weights, activations and cache", folder, kv_cache_dtype="fp8")
    # Only a long context's later queries are rounded. This rounds every one.
    with patch.object(AttentionParams, "rounded_from", 0):
        report("The same and queries, as in long contexts", folder, kv_cache_dtype="fp8")
    report("FP8 weights and activations", folder)
    # A small step leaves its activations unrounded. This applies that to every step.
    with patch.object(Fp8Linear, "rounds", lambda *_: False):
        report("FP8 weights and cache, as in small steps", folder, kv_cache_dtype="fp8")


if __name__ == "__main__":
    main()
