"""Routing and experts against their references, which run in float32 on the same values."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.gpu.compare import INTERPRETED, assert_near, needs_kernels, sizes
from tgi_trtllm._embedded.kernels.moe import add_experts, route, router_logits
from tgi_trtllm._embedded.kernels.moe.sizes import kernel_sizes
from tgi_trtllm._embedded.kernels.operands import Norm, Normed, Residual
from tgi_trtllm._embedded.layers.moe import Moe
from tgi_trtllm._embedded.parallel import ONE_RANK

pytestmark = needs_kernels

PADDING = 7
TOLERANCE = {torch.bfloat16: 0.01, torch.float16: 0.002, torch.float32: 1e-5}
DTYPES = sizes([torch.float16, torch.float32], [torch.bfloat16])
# Experts, top-k, hidden size and intermediate size.
ODD, SPARSE = (5, 3, 136, 43), (24, 2, 12, 8)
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
    expected = router_logits(None, x.float(), weight.float())
    assert_near(router_logits(bench.gpu, x, weight), expected, TOLERANCE[bench.dtype])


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
        route(gpu, logits, slots, PADDING, top_k, renormalize=renormalize)
        for gpu in (bench.gpu, None)
    )
    assert torch.equal(actual.experts, expected.experts)
    assert_near(actual.weights[slots != PADDING], expected.weights[slots != PADDING], 1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_token_that_overflowed_still_names_different_experts_that_exist(bench, dtype):
    values = [[torch.nan], [-torch.nan], [torch.inf], [-torch.inf]]
    logits = torch.tensor(values, dtype=dtype, device=bench.device).repeat(1, 5)
    slots = torch.zeros(4, dtype=torch.int64, device=bench.device)
    for chosen in route(bench.gpu, logits, slots, PADDING, 5, renormalize=True).experts:
        assert sorted(chosen.tolist()) == list(range(5))


def check_experts(bench, shape, tokens, skew=0.0):
    experts, top_k, hidden, inner = shape
    gate_up, down = weights_for(bench, experts, hidden, inner)
    x, slots = bench.random(tokens, hidden), slots_for(bench, tokens)
    x[slots == PADDING] = torch.nan
    logits = bench.random(tokens, experts) + bench.random(experts, scale=skew)
    routing = route(None, logits, slots, PADDING, top_k, renormalize=True)
    before = bench.random(tokens, hidden, scale=0.1)
    actual, again, expected = before.clone(), before.clone(), before.float().clone()
    add_experts(bench.gpu, x, routing, gate_up, down, actual)
    add_experts(None, x.float(), routing, gate_up.float(), down.float(), expected)
    assert_near(actual, expected, TOLERANCE[bench.dtype])
    assert torch.equal(actual[slots == PADDING], before[slots == PADDING])
    if not INTERPRETED:
        add_experts(bench.gpu, x, routing, gate_up, down, again)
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


@pytest.mark.parametrize(("shape", "tokens"), sizes([(SPARSE, 3), (SPARSE, 20)], [(ODD, 2500)]))
def test_all_tokens_may_choose_the_same_experts(bench, shape, tokens):
    check_experts(bench, shape, tokens, skew=1000)


@pytest.mark.parametrize("tokens", [5, 20])
def test_a_gpu_with_little_shared_memory(bench, tokens):
    check_experts(bench._replace(gpu=replace(bench.gpu, large_shared_memory=False)), ODD, tokens)


@pytest.mark.parametrize(("tokens", "ranks"), [(1, 1), (3, 1), (4, 1), (9, 1), (3, 2), (9, 2)])
def test_a_layer(bench, tokens, ranks):
    """In float32, where rounding does not change the routing."""
    bench = bench._replace(dtype=torch.float32)
    experts, top_k, hidden, inner = SPARSE
    parallel = ONE_RANK if ranks == 1 else SimpleNamespace(size=2, all_reduce=lambda x: 2 * x)
    router = bench.random(experts, hidden, scale=0.3)
    layer = Moe(router, *weights_for(bench, experts, hidden, inner), top_k, False, parallel)
    value, pending = bench.random(tokens, hidden), bench.random(tokens, hidden)
    norm = Norm(1 + bench.random(hidden, scale=0.2), 1e-5)

    def run(gpu):
        stream = Residual(value.clone(), pending)
        batch = SimpleNamespace(gpu=gpu, slots=slots_for(bench, tokens), padding_slot=PADDING)
        layer(Normed(stream, norm), stream, batch)
        return stream.settle()

    assert_near(run(bench.gpu), run(None), 1e-5)
