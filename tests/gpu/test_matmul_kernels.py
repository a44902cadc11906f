"""Norms, matmuls and SwiGLU against their references, which run in float32 on the same values."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.gpu.compare import INTERPRETED, assert_near, block_scaled, needs_kernels, sizes
from tgi_trtllm._embedded.kernels.matmul import tma_gemm, tma_tiling
from tgi_trtllm._embedded.kernels.matmul.tma_tiling import NARROW, TALL, WIDE
from tgi_trtllm._embedded.kernels.norm_act import add_normed, materialize
from tgi_trtllm._embedded.kernels.norm_act.reference import quantize_rows
from tgi_trtllm._embedded.kernels.operands import Gated, Norm, Normed, Residual
from tgi_trtllm._embedded.layers.mlp import DenseMlp
from tgi_trtllm._embedded.weights.formats.dense import DenseLinear
from tgi_trtllm._embedded.weights.formats.fp8 import BlockFp8Linear, Fp8Linear, by_channel
from tgi_trtllm._embedded.weights.formats.scaled import BlockScaledLinear
from tgi_trtllm._embedded.weights.linear import Linear

pytestmark = needs_kernels

ROWS = sizes([1, 3, 19, 33], [4, 5, 8, 9, 16, 32, 300])
# Two FP8 roundings of almost equal values can differ by a whole step, a sixteenth of the value.
TOLERANCE = {False: 0.01, True: 0.035}


class Rounded(Linear):
    """The next FP8 rounding magnifies any difference in how a result was stored."""

    def __init__(self, linear, dtype):
        self.linear, self.dtype = linear, dtype

    def __call__(self, x, batch):
        return self.linear(x, batch).to(self.dtype).float()


def linears(bench, outputs, inputs, fp8, bias):
    weight = bench.random(outputs, inputs, scale=inputs**-0.5)
    offsets = bench.random(outputs) if bias else None
    wide_offsets = offsets.float() if bias else None
    if fp8:
        rounded = by_channel(*quantize_rows(weight))
        linear, wide = Fp8Linear(rounded, offsets), Fp8Linear(rounded, wide_offsets)
    else:
        linear, wide = DenseLinear(weight, offsets), DenseLinear(weight.float(), wide_offsets)
    return linear, Rounded(wide, bench.dtype)


@pytest.mark.parametrize(
    ("rows", "prefill"), [*((rows, False) for rows in ROWS), (1, True), (7, True)]
)
@pytest.mark.parametrize(
    ("width", "intermediate_size", "fp8", "bias"),
    sizes(
        [(72, 43, False, True), (48, 272, True, True)],
        [(4096, 14336, False, False), (4096, 14336, True, False), (896, 4864, True, True)],
    ),
)
def test_a_layer_of_matmuls(bench, monkeypatch, rows, prefill, width, intermediate_size, fp8, bias):
    rounded = fp8 and (prefill or rows > 32)
    if INTERPRETED:
        # The CPU has no cuBLAS; the kernels on either side of the GEMM still run.
        monkeypatch.setattr(
            "tgi_trtllm._embedded.kernels.matmul.triton._unscaled_sums",
            lambda values, weight: values.float() @ weight.float().T,
        )
    # Coarse enough that their sum is exact.
    value, pending = ((bench.random(rows, width) * 16).round() / 16 for _ in range(2))
    norm_weight = 1 + bench.random(width, scale=0.2)
    square = linears(bench, width, width, fp8, bias)
    gate_up = linears(bench, 2 * intermediate_size, width, fp8, bias)
    down = linears(bench, width, intermediate_size, fp8, bias)

    def run(gpu, side, dtype):
        norm = Norm(norm_weight.to(dtype), 1e-5)
        batch = SimpleNamespace(gpu=gpu, round_activations=prefill)

        def stream():
            return Residual(value.to(dtype, copy=True), pending.to(dtype))

        added, fed = stream(), stream()
        square[side].add_to(added, pending.to(dtype), batch)
        DenseMlp(gate_up[side], down[side])(Normed(fed, norm), fed, batch)
        return [
            materialize(gpu, Normed(stream(), norm)),
            square[side](value.to(dtype), batch),
            square[side](Normed(stream(), norm), batch),
            added.settle(),
            fed.settle(),
        ]

    expected = run(None, 1, torch.float32)
    for actual, reference in zip(run(bench.gpu, 0, bench.dtype), expected, strict=True):
        assert_near(actual, reference, TOLERANCE[rounded])


@pytest.mark.parametrize("rows", sizes([1, 3, 65], [8, 16, 17, 64, 129, 300, 513]))
@pytest.mark.parametrize(
    ("encoding", "block", "has_fp8"),
    [
        ("fp8", (16, 32), True),
        ("fp8", (1, 32_768), False),
        ("int8", (1, 32_768), True),
        ("int4", (1, 32), True),
        ("mxfp4", (1, 32), True),
        ("nvfp4", (1, 16), False),
    ],
)
@pytest.mark.parametrize(("width", "intermediate_size"), sizes([(48, 16)], [(2880, 2112)]))
def test_block_scaled_weights(bench, rows, width, intermediate_size, encoding, block, has_fp8):
    bench = bench._replace(gpu=replace(bench.gpu, has_fp8=has_fp8))
    check_block_scaled(bench, rows, width, intermediate_size, encoding, block)


@pytest.mark.parametrize(
    ("rows", "dtype", "encoding", "block", "sides"),
    sizes(
        [
            (3, torch.bfloat16, "nvfp4", (1, 16), (96, 32)),
            (19, torch.float16, "int4", (1, 32), (1056, 32)),
        ],
        [
            (rows, *kind)
            for kind in [
                (torch.float16, "int4", (1, 128), (4096, 14336)),
                (torch.float16, "nvfp4", (1, 16), (1056, 3104)),
                (torch.bfloat16, "fp8", (128, 128), (5120, 17408)),
                (torch.bfloat16, "int4", (1, 64), (8192, 2080)),
            ]
            for rows in (1, 7, 31, 250)
        ],
    ),
)
def test_cuda_matmuls(cuda_bench, rows, dtype, encoding, block, sides):
    check_block_scaled(cuda_bench._replace(dtype=dtype), rows, *sides, encoding, block)


@pytest.mark.parametrize(
    ("rows", "dtype", "encoding", "block", "sides"),
    sizes(
        [
            (90, torch.float16, "w8a8", None, (16, 144)),
            (9, torch.float16, "w8a8", (16, 128), (272, 400)),
            (9, torch.float16, "int4", (1, 32), (288, 288)),
        ],
        [
            (rows, *kind)
            for kind in [
                (torch.bfloat16, "dense", None, (4096, 14336)),
                (torch.float16, "dense", None, (904, 1000)),
                (torch.bfloat16, "w8a8", None, (4096, 14336)),
                (torch.float16, "w8a8", None, (912, 4880)),
                (torch.bfloat16, "w8a8", (128, 128), (5120, 17408)),
                (torch.float16, "w8a8", (16, 256), (912, 4880)),
                (torch.float16, "int4", (1, 128), (4096, 14336)),
                (torch.bfloat16, "nvfp4", (1, 16), (1056, 3104)),
                (torch.bfloat16, "fp8", (128, 128), (5120, 17408)),
            ]
            for rows in (333, 4100)
        ],
    ),
)
def test_tma_gemm_at_each_tile_width(cuda_bench, monkeypatch, rows, dtype, encoding, block, sides):
    bench, (width, intermediate_size) = cuda_bench._replace(dtype=dtype), sides

    def linear(outputs, inputs):
        if not block:
            return linears(bench, outputs, inputs, encoding == "w8a8", bias=True)
        rounds, bias = encoding == "w8a8", bench.random(outputs)
        weight = block_scaled(bench, (outputs, inputs), "fp8" if rounds else encoding, block)
        if rounds:  # Quantizers give a block of zeros such scales.
            weight.scales[0, 1], weight.scales[-1, -1], weight.scales[-1, 0] = 0, 0, 1e-30
        kind = BlockFp8Linear if rounds else BlockScaledLinear
        return kind(weight, bias), kind(weight, bias.float())

    gate_up, down = linear(2 * intermediate_size, width), linear(width, intermediate_size)
    x, inner = bench.random(rows, width), bench.random(rows, intermediate_size)

    def run(gpu, side, dtype):
        batch, stream = SimpleNamespace(gpu=gpu, round_activations=True), Residual(x.to(dtype) / 2)
        down[side].add_to(stream, inner.to(dtype), batch)
        gated = materialize(gpu, gate_up[side].gated(x.to(dtype), "swiglu", batch))
        return gated, down[side](inner.to(dtype), batch), stream.settle()

    expected, blocks = run(None, 1, torch.float32), (NARROW, TALL, WIDE)
    splits = 2 if min(sides) > 256 else 1  # Each needs a slab of the weight.
    tilings = [(one, width, splits) for one in blocks for width in one.widths]
    if INTERPRETED:
        narrow, tall = NARROW._replace(widths=(32,)), TALL._replace(widths=(64,))
        tilings = [(narrow, 32, 2), (tall, 64, 2)]
        if encoding == "w8a8":
            width, splits = (64, 2) if block else (160, 1)
            tilings = [(WIDE._replace(widths=(width,)), width, splits)]
    monkeypatch.setattr(tma_gemm, "is_fastest", lambda *_: True)
    for tiling in tilings:
        monkeypatch.setattr(tma_tiling, "choose", lambda *_, at=tiling: tma_tiling.Tiling(*at))
        for actual, reference in zip(run(bench.gpu, 0, dtype), expected, strict=True):
            assert_near(actual, reference, TOLERANCE[encoding == "w8a8"])


@pytest.mark.parametrize("rows", sizes([5], [1, 33, 65]))
@pytest.mark.parametrize(("encoding", "block"), [("int4", (1, 32)), ("fp8", (16, 32))])
def test_matmuls_of_other_machines(other_bench, rows, encoding, block):
    check_block_scaled(other_bench, rows, *sizes([(48, 16)], [(2880, 2112)])[-1], encoding, block)


def check_block_scaled(bench, rows, width, intermediate_size, encoding, block):
    gate_up = block_scaled(bench, (2 * intermediate_size, width), encoding, block)
    down = block_scaled(bench, (width, intermediate_size), encoding, block)
    value, bias = bench.random(rows, width), bench.random(width)
    norm = Norm(1 + bench.random(width, scale=0.2).float(), 1e-5)

    def run(gpu, dtype):
        mlp = DenseMlp(
            BlockScaledLinear(gate_up, None), BlockScaledLinear(down, bias.to(dtype)), "geglu"
        )
        stream = Residual(value.to(dtype, copy=True))
        mlp(Normed(stream, norm), stream, SimpleNamespace(gpu=gpu))
        return stream.settle()

    assert_near(run(bench.gpu, bench.dtype), run(None, torch.float32), 0.01)


@pytest.mark.parametrize("glu", ["geglu", "clamped_swiglu"])
def test_glus(bench, glu):
    x = bench.random(3, 2 * 43, scale=5)
    expected = materialize(None, Gated(x.float(), glu))
    assert_near(materialize(bench.gpu, Gated(x, glu)), expected, 0.005)


@pytest.mark.parametrize("branches", [1, 2])
@pytest.mark.parametrize("width", sizes([72], [2816, 5376]))
def test_adding_normed_branches(bench, width, branches):
    stream, *updates = (bench.random(3, width, scale=2 + index) for index in range(1 + branches))
    last, *norms = (Norm(1 + bench.random(width, scale=0.2).float(), 0.1) for _ in range(3))
    pairs = list(zip(updates, norms if branches == 2 else [None], strict=True))
    expected = stream.float()
    add_normed(None, expected, [(update.float(), norm) for update, norm in pairs], last, 0.7)
    add_normed(bench.gpu, stream, pairs, last, 0.7)
    assert_near(stream, expected, 0.005)
