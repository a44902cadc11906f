"""Routing and experts against their references, which run in float32 on the same values."""

from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch

from tests.gpu.compare import INTERPRETED, assert_near, block_scaled, needs_kernels, sizes
from tgi_trtllm._embedded.kernels.matmul.reference import dequantize
from tgi_trtllm._embedded.kernels.moe import route, router_logits, run_experts
from tgi_trtllm._embedded.kernels.moe.reference import Experts, Gating
from tgi_trtllm._embedded.kernels.moe.sizes import kernel_sizes
from tgi_trtllm._embedded.kernels.operands import Norm, Normed, Residual
from tgi_trtllm._embedded.layers.moe import Moe, Router
from tgi_trtllm._embedded.parallel import ONE_RANK
from tgi_trtllm._embedded.weights.mixed_experts import Bank, MixedExperts, MixedStack

pytestmark = needs_kernels

PADDING = 7
TOLERANCE = {torch.bfloat16: 0.01, torch.float16: 0.002, torch.float32: 1e-5}
DTYPES = sizes([torch.float16, torch.float32], [torch.bfloat16])
# Experts, top-k, hidden size and intermediate size.
ODD, SPARSE = (5, 3, 136, 43), (24, 2, 12, 8)
GPT_OSS, QWEN3_5, GEMMA_4 = (32, 4, 2880, 2880), (256, 8, 2048, 512), (128, 8, 2816, 704)
QWEN3_30B, MIXTRAL = (128, 8, 2048, 768), (8, 2, 4096, 14_336)


def slots_for(bench, tokens):
    """Every third token is padding."""
    return torch.where(torch.arange(tokens, device=bench.device) % 3 == 1, PADDING, 0)


def weights_for(bench, experts, hidden, inner):
    gate_up = bench.random(experts, 2 * inner, hidden, scale=hidden**-0.5)
    return gate_up, bench.random(experts, hidden, inner, scale=inner**-0.5)


@pytest.mark.parametrize("tokens", sizes([1, 7, 65], [4, 5, 64]))
@pytest.mark.parametrize(("experts", "hidden"), sizes([(5, 136)], [(128, 2048), (60, 2880)]))
def test_router_logits(bench, tokens, experts, hidden):
    x, weight = bench.random(tokens, hidden), bench.random(experts, hidden)
    bias = bench.random(experts, scale=9) if tokens % 2 else None
    expected = router_logits(
        None, x.float(), weight.float(), bias if bias is None else bias.float()
    )
    assert_near(router_logits(bench.gpu, x, weight, bias), expected, TOLERANCE[bench.dtype])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("experts", "top_k", "renormalize"),
    [(1, 1, True), (5, 5, False), (60, 3, False), (128, 8, True)],
)
def test_routing(bench, dtype, experts, top_k, renormalize):
    logits, slots = bench._replace(dtype=dtype).random(9, experts, scale=3), slots_for(bench, 9)
    logits[2] = logits[2].abs().round()  # Ties.
    logits[3] -= 100
    last_bits = torch.randperm(experts, device=bench.device) * torch.finfo(dtype).eps
    logits[5] = 1 + last_bits
    logits[slots == PADDING] = torch.nan
    actual, expected = (
        route(gpu, logits, slots, PADDING, Gating(top_k, renormalize)) for gpu in (bench.gpu, None)
    )
    assert torch.equal(actual.experts, expected.experts)
    assert_near(actual.weights[slots != PADDING], expected.weights[slots != PADDING], 1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_token_that_overflowed_still_names_different_experts_that_exist(bench, dtype):
    values = [[torch.nan], [-torch.nan], [torch.inf], [-torch.inf]]
    logits = torch.tensor(values, dtype=dtype, device=bench.device).repeat(1, 5)
    slots = torch.zeros(4, dtype=torch.int64, device=bench.device)
    for chosen in route(bench.gpu, logits, slots, PADDING, Gating(5)).experts:
        assert sorted(chosen.tolist()) == list(range(5))


@pytest.mark.parametrize(
    ("experts", "top_k", "renormalize", "groups", "top_groups"),
    [(12, 3, True, 4, 2), (64, 4, False, 1, 1), (256, 8, True, 8, 4)],
)
def test_sigmoid_routing(bench, experts, top_k, renormalize, groups, top_groups):
    random, slots = bench._replace(dtype=torch.float32).random, slots_for(bench, 6)
    gating = Gating(top_k, renormalize, random(experts), random(experts), groups, top_groups)
    logits = random(6, experts)
    actual, expected = (route(gpu, logits, slots, PADDING, gating) for gpu in (bench.gpu, None))
    assert torch.equal(actual.experts, expected.experts)
    assert_near(actual.weights, expected.weights, 1e-5)


@pytest.mark.parametrize("shared", ["plain", "gated"])
def test_routing_to_a_shared_expert(bench, shared):
    logits, slots, gating = bench.random(6, 17), slots_for(bench, 6), Gating(4, shared=shared)
    actual, expected = (route(gpu, logits, slots, PADDING, gating) for gpu in (bench.gpu, None))
    assert torch.equal(actual.experts, expected.experts)
    assert_near(actual.weights, expected.weights, 1e-5)


def experts_for(bench, kind, count, hidden, inner):
    if kind == "mxfp4":
        sides = (2 * inner, hidden), (hidden, inner)
        weights = (block_scaled(bench, (count, *side), kind, (1, 32)) for side in sides)
        biases = (bench.random(count, outputs) for outputs, _ in sides)
        return Experts(*weights, "clamped_swiglu", *biases)
    if isinstance(kind, tuple):
        gate_up = block_scaled(bench, (count, 2 * inner, hidden), *kind)
        return Experts(gate_up, block_scaled(bench, (count, hidden, inner), *kind))
    return Experts(*weights_for(bench, count, hidden, inner), kind)


def check_experts(bench, shape, tokens, skew=0.0, kind="swiglu"):
    experts, top_k, hidden, inner = shape
    weights = experts_for(bench, kind, experts, hidden, inner)
    parts = (getattr(weights, field.name) for field in fields(weights))
    wide = Experts(*(part.float() if torch.is_tensor(part) else part for part in parts))
    x, slots = bench.random(tokens, hidden), slots_for(bench, tokens)
    x[slots == PADDING] = torch.nan
    logits = bench.random(tokens, experts) + bench.random(experts, scale=skew)
    routing = route(None, logits, slots, PADDING, Gating(top_k))
    before = bench.random(tokens, hidden, scale=0.1)
    actual, again, expected = before.clone(), before.clone(), before.float().clone()
    run_experts(bench.gpu, x, routing, weights, actual)
    run_experts(None, x.float(), routing, wide, expected)
    assert_near(actual, expected, TOLERANCE[bench.dtype])
    assert torch.equal(actual[slots == PADDING], before[slots == PADDING])
    if not INTERPRETED:
        run_experts(bench.gpu, x, routing, weights, again)
        assert torch.equal(again, actual)


def on_every_kernel(shapes, dtypes, more=()):
    return [
        pytest.param(shape, dtype, tokens, id=f"{shape}-{dtype}-{tokens}")
        for shape in shapes
        for dtype in dtypes
        for tokens in sorted({1, *kernel_sizes(*shape[:2]), *more})
    ]


@pytest.mark.parametrize(
    ("shape", "dtype", "tokens"),
    sizes(
        on_every_kernel([ODD], [torch.float16]),
        on_every_kernel([ODD], [torch.bfloat16, torch.float32])
        + on_every_kernel([QWEN3_30B, MIXTRAL], [torch.bfloat16], (2, 32, 4096))
        + on_every_kernel([QWEN3_30B], [torch.float16, torch.float32]),
    ),
)
def test_experts(bench, shape, dtype, tokens):
    check_experts(bench._replace(dtype=dtype), shape, tokens)


@pytest.mark.parametrize(
    ("shape", "kind", "tokens"),
    sizes(
        [
            (shape, kind, tokens)
            for shape, kind in [
                ((3, 2, 96, 32), "mxfp4"),
                ((3, 2, 80, 24), ("fp8", (8, 32))),
                ((3, 2, 80, 24), ("int4", (1, 16))),
                (SPARSE, "geglu"),
            ]
            for tokens in (1, 7)
        ],
        [
            (shape, kind, tokens)
            for shape, kind in [
                (GPT_OSS, "mxfp4"),
                (QWEN3_5, ("fp8", (128, 128))),
                ((257, 9, 2048, 512), ("fp8", (128, 128))),
                (QWEN3_30B, ("int4", (1, 128))),
                (GEMMA_4, ("nvfp4", (1, 16))),
                (GEMMA_4, "geglu"),
                (GEMMA_4, ("fp8", (1, 4096))),
            ]
            for tokens in (1, *kernel_sizes(*shape[:2]))
        ],
    ),
)
def test_other_formats_and_activations(bench, shape, kind, tokens):
    check_experts(bench, shape, tokens, kind=kind)


@pytest.mark.parametrize(("shape", "tokens"), sizes([(SPARSE, 3), (SPARSE, 20)], [(ODD, 2500)]))
def test_all_tokens_may_choose_the_same_experts(bench, shape, tokens):
    check_experts(bench, shape, tokens, skew=1000)


@pytest.mark.parametrize(
    ("shape", "kind", "tokens", "skew"),
    sizes(
        [
            ((3, 2, 96, 32), "mxfp4", 1, 0),
            ((3, 2, 96, 32), "mxfp4", 7, 0),
            ((6, 2, 288, 32), ("int4", (1, 32)), 29, 3),
            ((7, 2, 352, 32), "mxfp4", 130, 3),
            ((2, 2, 136, 72), "geglu", 260, 0),
        ],
        [
            ((3, 2, 96, 32), "mxfp4", 60, 0),
            ((3, 2, 144, 80), ("fp8", (8, 32)), 230, 1),
            (GPT_OSS, "mxfp4", 80, 3),
            (GPT_OSS, "mxfp4", 300, 1),
            (GPT_OSS, "mxfp4", 3000, 1),
            (GEMMA_4, ("nvfp4", (1, 16)), 150, 3),
        ],
    ),
)
def test_cuda_experts(cuda_bench, shape, kind, tokens, skew):
    """With a skew, experts differ in the width and the number of their tiles."""
    check_experts(cuda_bench, shape, tokens, skew, kind)


@pytest.mark.parametrize("tokens", sizes([3], [1, 100, 500]))
def test_experts_of_other_machines(other_bench, tokens):
    check_experts(other_bench, sizes([(3, 2, 96, 32)], [GPT_OSS])[-1], tokens, kind="mxfp4")


@pytest.mark.parametrize("tokens", [5, 20])
def test_a_gpu_with_little_shared_memory(bench, tokens):
    check_experts(bench._replace(gpu=replace(bench.gpu, large_shared_memory=False)), ODD, tokens)


@pytest.mark.parametrize("tokens", sizes([1, 19], [300]))
def test_experts_of_several_formats(bench, tokens):
    """Against one dense stack of the same values."""
    count, top_k, hidden, inner = sizes([(4, 2, 48, 32)], [(16, 4, 2880, 704)])[-1]

    def module(outputs, inputs, first_kind):
        members = list(range(0, count, 3)), [one for one in range(count) if one % 3]
        first = block_scaled(bench, (len(members[0]), outputs, inputs), *first_kind)
        weights = first, bench.random(len(members[1]), outputs, inputs, scale=inputs**-0.5)
        whole = torch.empty(count, outputs, inputs, device=bench.device)
        banks = []
        for own, weight in zip(members, weights, strict=True):
            whole[own] = dequantize(weight, torch.float32).float()
            banks.append(Bank.of(weight, own, count, bench.device))
        return tuple(banks), whole

    (gates, gate), (ups, up), (downs, down) = (
        module(inner, hidden, ("int4", (1, 16))),
        module(inner, hidden, ("fp8", (8, 32))),
        module(hidden, inner, ("nvfp4", (1, 16))),
    )
    biases = bench.random(count, 2 * inner), bench.random(count, hidden)
    mixed = MixedExperts(MixedStack((gates, ups)), MixedStack((downs,)), "swiglu", *biases)
    dense = Experts(torch.cat([gate, up], 1), down, "swiglu", *(one.float() for one in biases))
    x, slots = bench.random(tokens, hidden), slots_for(bench, tokens)
    routing = route(None, bench.random(tokens, count), slots, PADDING, Gating(top_k))
    batch = SimpleNamespace(gpu=bench.gpu, adapters=None)
    actual = Moe(None, mixed, ONE_RANK).routed(x, routing, batch)
    expected, real = run_experts(None, x.float(), routing, dense), slots != PADDING
    assert_near(actual[real], expected[real], 1.5 * TOLERANCE[bench.dtype])
    assert actual.isfinite().all()


@pytest.mark.parametrize(("tokens", "ranks"), [(1, 1), (3, 1), (4, 1), (9, 1), (3, 2), (9, 2)])
def test_a_layer(bench, tokens, ranks):
    """In float32, where rounding does not change the routing."""
    bench = bench._replace(dtype=torch.float32)
    experts, top_k, hidden, inner = SPARSE
    parallel = (
        ONE_RANK if ranks == 1 else SimpleNamespace(is_split=True, all_reduce=lambda x: 2 * x)
    )
    router = Router(bench.random(experts, hidden, scale=0.3), Gating(top_k, renormalize=False))
    layer = Moe(router, Experts(*weights_for(bench, experts, hidden, inner)), parallel)
    value, pending = bench.random(tokens, hidden), bench.random(tokens, hidden)
    norm = Norm(1 + bench.random(hidden, scale=0.2), 1e-5)

    def run(gpu):
        stream = Residual(value.clone(), pending)
        batch = SimpleNamespace(
            gpu=gpu, slots=slots_for(bench, tokens), padding_slot=PADDING, adapters=None
        )
        layer(Normed(stream, norm), stream, batch)
        return stream.settle()[batch.slots != PADDING]

    assert_near(run(bench.gpu), run(None), 1e-5)
