"""The cache write and both attention kernels against their references, over scattered pages."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.compare import assert_near, needs_kernels, sizes
from tgi_trtllm._contract import Request
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.kernels.operands import (
    FP8,
    Attention,
    Norm,
    decode_tile_tokens,
)
from tgi_trtllm._embedded.layers.rope import Rope
from tgi_trtllm._embedded.scheduling.schedule import Chunk, Schedule
from tgi_trtllm._embedded.scheduling.scheduler import Capacity
from tgi_trtllm._embedded.scheduling.sequence import Sequence
from tgi_trtllm._embedded.worker.batch import Layout
from tgi_trtllm._embedded.worker.state import State

pytestmark = needs_kernels

LAYERS = sizes(
    [
        {"heads": 3, "kv_heads": 1, "head_dim": 24, "normed": True, "fp8": True},
        {"heads": 2, "kv_heads": 2, "head_dim": 16, "window": 37, "softcap": 5.0},
    ],
    [
        {"heads": 32, "kv_heads": 8, "head_dim": 128},
        {"heads": 32, "kv_heads": 8, "head_dim": 128, "fp8": True},
        {"heads": 14, "kv_heads": 2, "head_dim": 64, "normed": True, "window": 100},
        {"heads": 8, "kv_heads": 4, "head_dim": 256},
    ],
)
# Each is a list of (tokens in the cache, new tokens), and the padded size if there is one.
BATCHES = sizes(
    [([(0, 1), (150, 1), (17, 7)], 16), ([(70, 1), (3, 9), (45, 140)], None)],
    [
        ([(7001, 1)], 1),
        ([(n * 7 % 300, 1) for n in range(130)] + [(20, 50), (0, 5), (300, 129)], 320),
        ([(n * 13 % 200, 1) for n in range(600)] + [(0, 33), (0, 1000), (2047, 1025)], None),
    ],
)


def make_batch(bench, layer, chunks, padded_rows):
    pages = sum(-(-sum(chunk) // PAGE_SIZE) for chunk in chunks)
    state = State(Capacity(len(chunks), 4096, pages, 8192), 0, bench.device)
    free = iter((1 + torch.randperm(pages)).tolist())
    plan = Schedule()
    for slot, (cached, new) in enumerate(sorted(chunks, key=lambda chunk: chunk[1])):
        sequence = Sequence(Request(slot, [0] * (cached + new), 1), reuses=False)
        sequence.slot = slot
        plan.chunks.append(Chunk(sequence, cached, cached + new))
        plan.new_pages += [
            (slot, index, next(free)) for index in range(-(-(cached + new) // PAGE_SIZE))
        ]
    state.apply(plan)
    layout = Layout(decode_tile_tokens(layer), 132, state.padding_slot)
    packed, shape, padded = layout.pack(plan, [padded_rows] if padded_rows else [])
    assert padded == (padded_rows is not None)
    return state.batch(torch.from_numpy(packed).to(bench.device), shape), plan.rows, pages


@pytest.mark.parametrize(("chunks", "padded_rows"), BATCHES)
@pytest.mark.parametrize(
    "settings", LAYERS, ids=lambda settings: "-".join(map(str, settings.values()))
)
def test_store_and_attend(bench, settings, chunks, padded_rows):
    settings = dict(settings)
    normed, fp8, size = settings.pop("normed", 0), settings.pop("fp8", 0), settings["head_dim"]
    rope = Rope.read({"rope_type": "default", "rope_theta": 1e4}, size, 8192)
    layer = Attention(**settings, scale=size**-0.5, rope=rope.table(8192, bench.device))
    layer.key_scale, layer.value_scale = 0.7, 0.3
    if normed:
        layer.query_norm, layer.key_norm = (
            Norm(1 + bench.random(size, scale=0.2), 1e-6) for _ in "qk"
        )
    batch, rows, pages = make_batch(bench, layer, chunks, padded_rows)
    layer.cache = bench.random(2, layer.kv_heads, (pages + 1) * PAGE_SIZE, size)
    layer.cache = layer.cache.to(FP8 if fp8 else bench.dtype)
    expected_layer = replace(layer, cache=layer.cache.clone())
    qkv = bench.random(len(batch.tokens), (layer.heads + 2 * layer.kv_heads) * size, scale=1.5)
    reference_qkv = qkv.clone()

    bench.kernels.store(qkv, layer, batch)
    bench.reference.store(reference_qkv, expected_layer, batch)
    queries = slice(layer.heads * size)
    assert_near(qkv[:, queries], reference_qkv[:, queries], 0.01)
    entries = (
        side.cache.float()[:, :, PAGE_SIZE:].permute(2, 0, 1, 3) for side in (layer, expected_layer)
    )
    assert_near(*entries, 0.06 if fp8 else 0.01)

    expected = bench.reference.attend(qkv.float(), layer, batch)
    assert_near(bench.kernels.attend(qkv, layer, batch)[:rows], expected[:rows], 0.01)
