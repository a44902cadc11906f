import os

import pytest
import torch

from tgi_trtllm._embedded.kernels.operands import FP8, BlockScaled

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_kernels = [] if INTERPRETED else pytest.mark.gpu


def sizes(small, large):
    """The interpreter is too slow for the large cases."""
    return small if INTERPRETED else small + large


def assert_near(actual, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    assert actual.shape == expected.shape
    actual, expected = actual.double().flatten(1), expected.double().flatten(1)
    worst = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    assert worst < tolerance, f"a row is off by {worst:.2%}"


def block_scaled(bench, shape, encoding, block):
    """A random weight whose products have a spread of about one, and whose scales all differ."""
    *experts, outputs, inputs = shape
    blocks = *experts, -(-outputs // block[0]), -(-inputs // block[1])
    scales = (0.5 + torch.rand(blocks, device=bench.device)) * inputs**-0.5

    def codes(low, high, size):
        return torch.randint(low, high, size, dtype=torch.uint8, device=bench.device)

    if encoding in ("fp8", "int8"):
        values = bench.random(*shape, scale=25).to(FP8 if encoding == "fp8" else torch.int8)
        return BlockScaled(values, scales / 25, block)
    values = codes(0, 256, (*experts, outputs, inputs // 2))
    if encoding == "int4":
        return BlockScaled(values, (scales / 6).half(), block, codes(0, 16, blocks))
    if encoding == "nvfp4":
        row_scales = (0.5 + torch.rand(*experts, outputs, 1, device=bench.device)) / 300
        return BlockScaled(values, (scales * 100).to(FP8), block, row_scales=row_scales)
    lowest = 124 - inputs.bit_length() // 2
    return BlockScaled(values, codes(lowest, lowest + 3, blocks), block)


def record_compiles(monkeypatch):
    """A list that gains an entry for each kernel compiled from now on."""
    import triton

    from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel

    compiled, build = [], Kernel.compile
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    monkeypatch.setattr(Kernel, "compile", lambda self: compiled.append(self.source) or build(self))
    return compiled
