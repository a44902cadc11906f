"""Rows of a quantized table, against those of the whole table widened."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.compare import assert_near, block_scaled, needs_kernels, sizes
from tgi_trtllm._embedded.kernels.embedding import look_up
from tgi_trtllm._embedded.kernels.matmul.reference import dequantize

pytestmark = needs_kernels


@pytest.mark.parametrize("width", sizes([1120], [2880]))
@pytest.mark.parametrize(
    ("encoding", "block", "has_fp8"),
    [
        ("int4", (1, 128), True),
        ("int8", (1, 4096), True),
        ("fp8", (8, 128), True),
        ("fp8", (8, 128), False),
        ("mxfp4", (1, 32), True),
        ("nvfp4", (1, 16), True),
    ],
)
def test_look_up(bench, width, encoding, block, has_fp8):
    table = block_scaled(bench, (40, width), encoding, block)
    rows = torch.tensor([[39, 1], [0, 1], [17, 1], [39, 1]], device=bench.device)[:, 0]
    expected = dequantize(table, torch.float32)[rows]
    assert torch.equal(look_up(None, table, rows, torch.float32), expected)
    gpu = replace(bench.gpu, has_fp8=has_fp8 and bench.gpu.has_fp8)
    assert_near(look_up(gpu, table, rows, bench.dtype), expected, torch.finfo(bench.dtype).eps)
