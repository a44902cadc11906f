"""The LoRA kernels against their references, and those against each row's own product."""

import pytest
import torch

from tests.gpu.compare import assert_near, block_scaled, needs_kernels, sizes
from tgi_trtllm._embedded.kernels.lora import add_low_rank, project_experts
from tgi_trtllm._embedded.kernels.lora.operands import (
    NONE,
    BatchAdapters,
    Factors,
    Tiles,
    tile_size,
)
from tgi_trtllm._embedded.kernels.norm_act import materialize
from tgi_trtllm._embedded.kernels.operands import Gated, Norm, Normed, Residual

pytestmark = needs_kernels
SLOTS = 3


def factors_of(bench, widths, inputs, rank, members=(1, 1)):
    a = bench.random(SLOTS, members[0], len(widths) * rank, inputs, scale=inputs**-0.5)
    b = bench.random(SLOTS, members[1], sum(widths), rank, scale=rank**-0.5)
    return Factors.of(a, b, widths, bench.device)


def adapters_of(bench, tokens):
    """The first token has an adapter, and the last tile is empty."""
    slots, size = (torch.arange(tokens) * 7 + 2) % (SLOTS + 1) - 1, tile_size(tokens)
    tiles = [
        (slot, [*rows.tolist(), *[NONE] * (size - len(rows))])
        for slot in slots.unique().tolist()
        for rows in (slots == slot).nonzero()[:, 0].split(size)
    ]
    parts = (*zip(*tiles, (NONE, [NONE] * size), strict=True), slots.tolist())
    *tiled, slots = (torch.tensor(one, dtype=torch.int32, device=bench.device) for one in parts)
    return BatchAdapters(Tiles(*tiled), slots, on_experts=True)


def row_by_row(y, x, factors, slots, members=None):
    expected, rank = y.double().clone(), factors.b.shape[-1]
    members = [0] * len(y) if members is None else members.tolist()
    for row, (slot, member) in enumerate(zip(slots.tolist(), members, strict=True)):
        if slot != NONE:
            a, b = (one[slot, member % one.shape[1]].double() for one in (factors.a, factors.b))
            shrunk = (a @ x[row * len(x) // len(y)].double()).split(rank)
            expected[row] += torch.cat(list(map(torch.mv, b.split(factors.widths), shrunk)))
    return expected


@pytest.mark.parametrize(
    ("tokens", "widths", "inputs", "rank", "normed", "glu"),
    sizes(
        [
            (1, [136, 24, 24], 600, 16, True, None),
            (5, [72, 72], 96, 128, True, "swiglu"),
            (21, [3], 4200, 16, False, None),
            (260, [40, 40], 600, 32, False, "geglu"),
        ],
        [
            (tokens, *shape)
            for tokens in (1, 64, 1000)
            for shape in [
                ([4096, 1024, 1024], 4096, 16, True, None),
                ([14_336, 14_336], 4096, 16, True, "swiglu"),
                ([4096], 14_336, 16, False, None),
                ([1024, 1024], 2880, 256, True, "swiglu"),
            ]
        ],
    ),
    ids=str,
)
def test_each_token_gets_its_own_adapter(bench, tokens, widths, inputs, rank, normed, glu):
    factors, adapters = factors_of(bench, widths, inputs, rank), adapters_of(bench, tokens)
    x, y = bench.random(tokens, inputs, scale=5 if normed else 1), bench.random(tokens, sum(widths))
    if normed:
        x = Normed(Residual(x), Norm(1 + bench.random(inputs, scale=0.3), 1e-5))
    expected = row_by_row(y, materialize(None, x), factors, adapters.slots)
    expected = materialize(None, Gated(expected, glu)) if glu else expected
    for gpu in (bench.gpu, None):
        options = {"glu": glu, "x_is_old": tokens == 1}
        assert_near(
            add_low_rank(gpu, y.clone(), x, factors, adapters.tiles, **options), expected, 0.02
        )


@pytest.mark.parametrize("members", [(3, 1), (1, 3)])
@pytest.mark.parametrize("tokens", sizes([6], [1, 300]))
def test_each_head_has_one_factor_of_its_own(bench, members, tokens):
    factors, adapters = factors_of(bench, [40], 24, 16, members), adapters_of(bench, tokens)
    x, y = bench.random(3 * tokens, 24), bench.random(3 * tokens, 40)
    heads = torch.arange(3).repeat_interleave(tokens)
    expected = row_by_row(y, x, factors, adapters.slots.repeat(3), heads)
    assert_near(add_low_rank(bench.gpu, y, x, factors, adapters.by_head(3)), expected, 0.02)


@pytest.mark.parametrize("encoding", sizes([None, "int4"], ["fp8", "mxfp4"]))
@pytest.mark.parametrize("tokens", sizes([2, 30], [700]))
def test_each_assignment_gets_its_expert_and_its_update(bench, encoding, tokens):
    shape = count, outputs, inputs = 5, 72, 160
    weight = bench.random(*shape, scale=inputs**-0.5)
    if encoding:
        weight = block_scaled(bench, shape, encoding, (1, 32))
    adapters, x = adapters_of(bench, tokens), bench.random(tokens, inputs)
    # No token chooses expert 0, and the last token is padding.
    chosen = (1 + torch.rand(tokens, count - 1).argsort(dim=1)[:, :3]).int().to(bench.device)
    chosen[-1], adapters.slots[-1] = NONE, NONE
    operands = x, chosen, weight, bench.random(count, outputs)
    y = project_experts(bench.gpu, *operands)
    assert_near(y[:-3], project_experts(None, *operands)[:-3], 0.02)

    factors = factors_of(bench, [outputs], inputs, 32, (count, count))
    expected = row_by_row(y, x, factors, adapters.slots.repeat_interleave(3), chosen.flatten())
    add_low_rank(bench.gpu, y, x, factors, adapters.by_assignment(chosen))
    assert_near(y[:-3], expected[:-3], 0.02)
