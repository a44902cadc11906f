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


def block_scaled(bench, shape, block, fp4=False):
    """A random weight whose products have a spread of about one, and whose scales all differ."""
    *experts, outputs, inputs = shape
    blocks = *experts, -(-outputs // block[0]), -(-inputs // block[1])
    if fp4:
        options = {"dtype": torch.uint8, "device": bench.device}
        values = torch.randint(256, (*experts, outputs, inputs // 2), **options)
        lowest = 126 - inputs.bit_length() // 2
        return BlockScaled(values, torch.randint(lowest, lowest + 3, blocks, **options), block)
    scales = (0.5 + torch.rand(blocks, device=bench.device)) * inputs**-0.5 / 50
    return BlockScaled(bench.random(*shape, scale=50).to(FP8), scales, block)
