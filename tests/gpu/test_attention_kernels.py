"""The cache write and both attention kernels against their references, over scattered pages."""

from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.gpu.compare import assert_near, needs_kernels, sizes
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE, CacheLayout, Paged, pages_for
from tgi_trtllm._embedded.kernels.attention import attend, store_kv
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import BatchImages
from tgi_trtllm._embedded.kernels.mla import attend_latent, store_latent
from tgi_trtllm._embedded.kernels.mla.params import MlaParams
from tgi_trtllm._embedded.kernels.operands import FP8, Norm
from tgi_trtllm._embedded.layers.rope import Rope
from tgi_trtllm._embedded.step import Capacity, PrefillChunk, StepInput
from tgi_trtllm._embedded.worker.batch import BatchPacker
from tgi_trtllm._embedded.worker.state import DeviceState

pytestmark = needs_kernels

LAYERS = sizes(
    [
        {"heads": 3, "kv_heads": 1, "head_dim": 24, "normed": True, "fp8": True},
        {"heads": 2, "kv_heads": 2, "head_dim": 16, "window": 37, "softcap": 5.0},
        {"heads": 2, "kv_heads": 1, "head_dim": 24, "rotated": 8, "rope_span": 4, "gated": True}
        | {"normed": True, "value_norm": True, "sinks": True, "query_scales": True},
        {"heads": 2, "kv_heads": 1, "head_dim": 16, "rotated": 4, "window": 37, "stores": False},
    ],
    [
        {"heads": 32, "kv_heads": 8, "head_dim": 128},
        {"heads": 32, "kv_heads": 8, "head_dim": 128, "fp8": True},
        {"heads": 14, "kv_heads": 2, "head_dim": 64, "normed": True, "window": 100},
        {"heads": 8, "kv_heads": 4, "head_dim": 256},
        {"heads": 64, "kv_heads": 8, "head_dim": 64, "window": 128, "sinks": True},
        {"heads": 24, "kv_heads": 4, "head_dim": 256, "rotated": 64, "rope_span": 32}
        | {"normed": True, "gated": True},
        {"heads": 16, "kv_heads": 2, "head_dim": 512, "rotated": 128}
        | {"normed": True, "value_norm": True},
        {"heads": 8, "kv_heads": 2, "head_dim": 512, "normed": True, "stores": False, "fp8": True},
    ],
)
# Each is a list of (tokens in the cache, new tokens), and the padded size if there is one.
BATCHES = sizes(
    [([(0, 1), (150, 1), (17, 7)], 16), ([(70, 1), (3, 9), (45, 140)], None)],
    [
        ([(7001, 1)], 1),
        ([(n % 90, 1) for n in range(140)] + [(7001, 3), (2000, 1)], None),
        ([(n * 7 % 300, 1) for n in range(130)] + [(20, 50), (0, 5), (300, 129)], 320),
        ([(n * 13 % 200, 1) for n in range(600)] + [(0, 33), (0, 1000), (2047, 1025)], None),
    ],
)


def make_batch(bench, layer, chunks, padded_rows, cache_dtype, neighbours=()):
    """The pages behind a window are the last one, which is full of NaN."""
    pages = 1 + sum(pages_for(sum(chunk)) for chunk in chunks)
    config = SimpleNamespace(device=bench.device, gpu=bench.gpu, cache_dtype=cache_dtype)
    layout = CacheLayout.of([layer.cache_spec, *neighbours])
    state = DeviceState(layout, Capacity(len(chunks), 4096, pages, 8192), config)
    values = bench.random(*state.cache.pool.shape)
    values[:, -1] = torch.nan
    state.cache.pool.copy_(values)
    free, prefills, new_pages = iter((1 + torch.randperm(pages - 1)).tolist()), [], []
    for slot, (cached, new) in enumerate(sorted(chunks, key=lambda chunk: chunk[1])):
        prefills.append(PrefillChunk(slot, cached, np.zeros(new, np.int32)))
        first = (cached + 1 - layer.window) // PAGE_SIZE if layer.window else 0
        new_pages += [
            (0, slot, index, next(free) if index >= first else pages)
            for index in range(pages_for(cached + new))
        ]
    nothing = np.empty(0, np.int64)
    step = StepInput([], np.array(new_pages), nothing, nothing, 0, 0, prefills)
    state.apply(step)
    packer = BatchPacker([layer], 132, state.padding_slot)
    packed, shape, padded = packer.pack(step, [padded_rows] if padded_rows else [])
    assert padded == (padded_rows is not None)
    return state.batch(torch.from_numpy(packed).to(bench.device), shape), step.tokens


def poison_past_the_ends(batch):
    """The rest of a sequence's last page has never been written."""
    entries, _, slot_mapping = batch.layer_cache(0)
    rows = slot_mapping.tolist()
    for run in batch.runs:
        if run.slot != batch.padding_slot:
            end = rows[run.tokens.stop - 1] + 1
            entries[:, :, end : pages_for(end) * PAGE_SIZE] = torch.nan


@pytest.mark.parametrize(("chunks", "padded_rows"), BATCHES)
@pytest.mark.parametrize(
    "settings", LAYERS, ids=lambda settings: "-".join(map(str, settings.values()))
)
def test_store_and_attend(bench, settings, chunks, padded_rows):
    check_attention(bench, settings, chunks, padded_rows)


@pytest.mark.parametrize(
    "settings",
    sizes(
        [
            {"heads": 2, "kv_heads": 1, "head_dim": 64, "window": 300, "sinks": True},
            {"heads": 2, "kv_heads": 1, "head_dim": 128, "gated": True, "fp8": True},
        ],
        [
            {"heads": 16, "kv_heads": 8, "head_dim": 256, "window": 1024, "softcap": 5.0},
            {"heads": 16, "kv_heads": 1, "head_dim": 256, "fp8": True, "stores": False},
            {"heads": 64, "kv_heads": 8, "head_dim": 64, "sinks": True, "fp8": True},
        ],
    ),
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_cuda_attention(cuda_bench, settings):
    """With contexts that are split, and one whose first pass needs no mask."""
    chunks = sizes([(0, 1), (700, 2), (130, 40)], [(8000, 19), (5000, 1), (3000, 700)])
    check_attention(cuda_bench, settings, chunks, None)


@pytest.mark.parametrize("head_dim", sizes([64], [128, 256]))
def test_late_queries_are_rounded_beside_an_fp8_cache(cuda_bench, monkeypatch, head_dim):
    """The first tile has queries of both kinds. Without RoPE, both sides round the same values."""
    monkeypatch.setattr(AttentionParams, "rounded_from", 100)
    settings = {"heads": 1, "kv_heads": 1, "head_dim": head_dim, "fp8": True, "rotated": 0}
    chunks = [(120, 1), *sizes([(7, 140)], [(30, 2000)])[-1:]]
    queries, positions = check_attention(cuda_bench, settings, chunks, None)
    # FP8 has three bits of mantissa.
    has_three_bits = (queries.float().frexp().mantissa * 16 % 1 == 0).all(dim=1)
    assert torch.equal(has_three_bits, positions >= 100)


@pytest.mark.parametrize(
    "settings",
    sizes(
        [{"heads": 2, "kv_heads": 2, "head_dim": 64, "window": 37}],
        [
            {"heads": 16, "kv_heads": 8, "head_dim": 256, "window": 1024},
            {"heads": 16, "kv_heads": 8, "head_dim": 256, "window": 1024, "fp8": True},
            {"heads": 16, "kv_heads": 2, "head_dim": 512},
        ],
    ),
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_pages_that_also_hold_heads_of_another_size(cuda_bench, settings):
    chunks = sizes([(70, 1), (45, 40)], [(5000, 1), (300, 3), (3000, 700)])
    neighbour = Paged((2, 1, 128), settings.get("window"))
    check_attention(cuda_bench, settings, chunks, None, neighbours=[neighbour])


def test_attention_of_other_machines(other_bench):
    settings = sizes([LAYERS[0]], [{"heads": 32, "kv_heads": 8, "head_dim": 128}])[-1]
    check_attention(
        other_bench, settings, sizes([(150, 1), (9, 33)], [(3000, 1), (2047, 300)]), None
    )


@pytest.mark.parametrize(
    "settings",
    sizes(
        [LAYERS[1], LAYERS[3]],
        [
            {"heads": 16, "kv_heads": 8, "head_dim": 256, "window": 100, "normed": True},
            {"heads": 32, "kv_heads": 16, "head_dim": 128, "fp8": True},
        ],
    ),
    ids=lambda settings: "-".join(map(str, settings.values())),
)
def test_an_images_tokens_see_each_other(bench, settings):
    def with_images(batch):
        """The second image crosses a tile's end, and ends the chunk."""
        ahead = torch.zeros(len(batch.tokens), dtype=torch.int32)
        ahead[4:13], ahead[-50:] = torch.arange(8, -1, -1), torch.arange(49, -1, -1)
        batch.images = BatchImages(None, None, 0, None, ahead.to(bench.device))

    settings = settings | {"bidirectional": True}
    check_attention(bench, settings, [(70, 1), (45, 140)], None, with_images)


def test_mrope_shifts_each_sequences_positions(bench):
    def with_shifts(batch):
        batch.cache.rope_shifts = torch.tensor([-60, -3, 0], device=bench.device)

    settings = LAYERS[2] | {"rope_axes": torch.zeros(8, dtype=torch.int64)}
    check_attention(bench, settings, [(70, 1), (17, 7)], 16, with_shifts)


def check_attention(bench, settings, chunks, padded_rows, change=lambda batch: None, neighbours=()):
    settings = dict(settings)
    normed, fp8, size = settings.pop("normed", 0), settings.pop("fp8", 0), settings["head_dim"]
    rotated = settings.pop("rotated", size)
    rope = Rope.read({"rope_type": "default", "rope_theta": 1e4}, rotated or size, 8192)
    for name, length in ("sinks", settings["heads"]), ("query_scales", 8192):
        if name in settings:
            settings[name] = 1 + bench.random(length, scale=0.5).float()
    norms = [Norm(1 + bench.random(size, scale=0.2), 1e-6) if normed else None for _ in "qk"]
    layer = AttentionParams(
        layer=0,
        scale=size**-0.5,
        rope=rope.table(8192, bench.device) if rotated else None,
        query_norm=norms[0],
        key_norm=norms[1],
        key_scale=0.7,
        value_scale=0.3,
        **settings,
    )
    cache_dtype = FP8 if fp8 else bench.dtype
    batch, rows = make_batch(bench, layer, chunks, padded_rows, cache_dtype, neighbours)
    change(batch)
    reference_batch = replace(batch, cache=deepcopy(batch.cache))
    query_heads = layer.heads * layer.query_step
    qkv = bench.random(len(batch.tokens), (query_heads + 2 * layer.new_kv_heads) * size, scale=1.5)
    reference_qkv = qkv.clone()

    store_kv(bench.gpu, qkv, layer, batch)
    store_kv(None, reference_qkv, layer, reference_batch)
    queries = slice(query_heads * size)
    assert_near(qkv[:, queries], reference_qkv[:, queries], 0.01)
    entries = (
        side.cache.pool[:, 1:-1]
        .float()
        .unflatten(2, (PAGE_SIZE, -1))
        .permute(1, 2, 0, 3)
        .flatten(0, 1)
        for side in (batch, reference_batch)
    )
    assert_near(*entries, 0.06 if fp8 else 0.01)

    poison_past_the_ends(batch)
    expected = attend(None, qkv.float(), layer, batch)
    assert_near(attend(bench.gpu, qkv, layer, batch)[:rows], expected[:rows], 0.01)
    return qkv[:rows, queries], batch.positions[:rows]


@pytest.mark.parametrize(("chunks", "padded_rows"), BATCHES)
@pytest.mark.parametrize(
    ("heads", "latent", "rotated", "interleaved", "fp8"),
    sizes(
        [(3, 24, 12, True, False), (2, 16, 8, False, True)],
        [(20, 512, 64, True, False), (128, 512, 64, True, True)],
    ),
)
def test_latent_attention(bench, heads, latent, rotated, interleaved, fp8, chunks, padded_rows):
    check_latent_attention(bench, heads, latent, rotated, interleaved, fp8, chunks, padded_rows)


# Contexts that are split, and more decode tiles than every block can look at.
WIDE_BATCHES = sizes(
    [([(0, 1), (150, 3), (40, 35)], None)],
    [([(8000, 19), (5000, 1), (3000, 700)], None), ([(7001, 1)] + [(30, 1)] * 200, None)],
)


@pytest.mark.parametrize(("chunks", "padded_rows"), WIDE_BATCHES)
@pytest.mark.parametrize("heads", sizes([3], [16, 20, 128]))
def test_cuda_latent_attention(cuda_bench, heads, chunks, padded_rows):
    check_latent_attention(cuda_bench, heads, 512, 64, True, False, chunks, padded_rows)


@pytest.mark.parametrize(("chunks", "padded_rows"), WIDE_BATCHES)
@pytest.mark.parametrize(("heads", "kv_heads"), sizes([(2, 2)], [(8, 2), (32, 4)]))
def test_cuda_attention_with_wide_heads(cuda_bench, heads, kv_heads, chunks, padded_rows):
    settings = {"heads": heads, "kv_heads": kv_heads, "head_dim": 512}
    check_attention(cuda_bench, settings, chunks, padded_rows)


def check_latent_attention(bench, heads, latent, rotated, interleaved, fp8, chunks, padded_rows):
    rope = Rope.read({"rope_type": "default", "rope_theta": 1e4}, rotated, 8192)
    layer = MlaParams(
        *(0, heads, 1, latent + rotated, latent**-0.5),
        rope=rope.table(8192, bench.device),
        key_norm=Norm(1 + bench.random(latent, scale=0.2), 1e-6),
        latent_dim=latent,
        interleaved=interleaved,
    )
    batch, rows = make_batch(bench, layer, chunks, padded_rows, FP8 if fp8 else bench.dtype)
    reference_batch, tokens = replace(batch, cache=deepcopy(batch.cache)), len(batch.tokens)
    queries, new = bench.random(tokens, heads, 16 + rotated), bench.random(tokens, latent + rotated)
    reference_queries = queries.clone()

    # Two FP8 roundings of almost equal values can be a step apart, so the reference has none.
    narrow, *rest = reference_batch.cache.layers[0]
    reference_batch.cache.layers[0] = narrow.to(bench.dtype), *rest
    store_latent(None, reference_queries, new.clone(), layer, reference_batch)
    store_latent(bench.gpu, queries, new, layer, batch)
    assert_near(queries, reference_queries, 0.01)
    entries = (
        side.layer_cache(0).entries.float()[0, 0, PAGE_SIZE:-PAGE_SIZE]
        for side in (batch, reference_batch)
    )
    assert_near(*entries, 0.06 if fp8 else 0.01)

    poison_past_the_ends(batch)
    absorbed = bench.random(heads, tokens, latent, scale=1.5)
    expected = attend_latent(None, absorbed.float(), queries.float(), layer, batch)
    actual = attend_latent(bench.gpu, absorbed, queries, layer, batch)
    assert_near(actual[:rows], expected[:rows], 0.01)
