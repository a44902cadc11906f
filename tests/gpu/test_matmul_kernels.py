"""Norms, products and SwiGLU against their reference, which run in float32 on the same values."""

import pytest
import torch

from tests.gpu.compare import INTERPRETED, assert_near, needs_kernels, sizes
from tgi_trtllm._embedded.kernels.operands import (
    MAX_UNROUNDED_TOKENS,
    Linear,
    Norm,
    Residual,
)
from tgi_trtllm._embedded.kernels.reference import quantize_rows

pytestmark = needs_kernels

ROWS = sizes([1, 3, 19, 33], [4, 5, 16, 32, 300])
# Two FP8 roundings of almost equal values can differ by a whole step, a sixteenth of the value.
TOLERANCE = {False: 0.01, True: 0.035}


def linears(bench, outputs, inputs, fp8, bias):
    weight = bench.random(outputs, inputs, scale=inputs**-0.5)
    offsets = bench.random(outputs) if bias else None
    wide_offsets = offsets.float() if bias else None
    if fp8:
        values, scale = quantize_rows(weight)
        return Linear(values, offsets, scale), Linear(values, wide_offsets, scale)
    return Linear(weight, offsets), Linear(weight.float(), wide_offsets)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize(
    ("width", "intermediate_size", "fp8", "bias"),
    sizes(
        [(72, 43, False, True), (48, 272, True, True)],
        [(4096, 14336, False, False), (4096, 14336, True, False), (896, 4864, True, True)],
    ),
)
def test_a_layer_of_products(bench, rows, width, intermediate_size, fp8, bias):
    rounded = fp8 and rows > MAX_UNROUNDED_TOKENS
    if INTERPRETED and rounded:
        bench = bench._replace(kernels=_with_emulated_fp8_product(bench.kernels))
    # Coarse enough that their sum is exact.
    value, pending = ((bench.random(rows, width) * 16).round() / 16 for _ in range(2))
    norm_weight = 1 + bench.random(width, scale=0.2)
    square = linears(bench, width, width, fp8, bias)
    gate_up = linears(bench, 2 * intermediate_size, width, fp8, bias)
    down = linears(bench, width, intermediate_size, fp8, bias)

    def run(kernels, side, dtype):
        norm = Norm(norm_weight.to(dtype), 1e-5)

        def stream():
            return Residual(value.to(dtype, copy=True), pending.to(dtype))

        added, fed = stream(), stream()
        kernels.accumulate(added, pending.to(dtype), square[side])
        kernels.feed_forward(fed, norm, gate_up[side], down[side])
        return [
            kernels.normalize(stream(), norm),
            kernels.linear(value.to(dtype), square[side]),
            kernels.project(stream(), norm, square[side]),
            added.settle(),
            fed.settle(),
        ]

    expected = run(_with_rounded_products(bench), 1, torch.float32)
    for actual, reference in zip(run(bench.kernels, 0, bench.dtype), expected, strict=True):
        assert_near(actual, reference, TOLERANCE[rounded])


def _with_rounded_products(bench):
    """The next FP8 rounding magnifies any difference in how a product was stored."""

    class Rounded(type(bench.reference)):
        def linear(self, x, linear):
            return super().linear(x, linear).to(bench.dtype).float()

    return Rounded()


def _with_emulated_fp8_product(kernels):
    """The CPU has no cuBLAS; the kernels on either side of the product still run."""
    from tgi_trtllm._embedded.kernels.norm_act import triton as rows

    class Emulated(type(kernels)):
        def _cublas(self, x, linear, dtype):
            product = x.values.float() @ linear.weight.float().T
            return rows.rescale(self._gpu, product[None], x.scale, linear, dtype)

    return Emulated(kernels._gpu)
