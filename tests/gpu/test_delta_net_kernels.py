"""Both delta-rule kernels against the reference, over steps that carry their states along."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.gpu.compare import INTERPRETED, assert_near, needs_kernels, sizes
from tgi_trtllm._contract import Sampling
from tgi_trtllm._embedded.cache.specs import CacheLayout
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.delta_net import gated_delta_net
from tgi_trtllm._embedded.kernels.delta_net.params import DeltaNetParams
from tgi_trtllm._embedded.kernels.operands import Norm
from tgi_trtllm._embedded.step import Capacity, PrefillChunk, SlotSetup, StepInput
from tgi_trtllm._embedded.worker.batch import BatchPacker
from tgi_trtllm._embedded.worker.state import DeviceState

pytestmark = needs_kernels

DRAFTS = 2
ATTENTION = AttentionParams(0, heads=4, kv_heads=1, head_dim=16, scale=1.0)
# Each is the positions of slots that verify drafts, those of plain decodes, the chunks as slot,
# start and length, and the padded size.
STEPS = [
    ({}, {}, [(0, 0, 1), (1, 0, 6), (2, 0, 35)], None),
    ({0: 1}, {}, [(1, 6, 2)], 8),
    ({0: 4}, {1: 8}, [(2, 35, 70)], None),  # Both drafts were accepted.
    ({0: 5}, {1: 8, 2: 105}, [], 8),  # None was, and the step of slot 1 was dropped.
    ({}, {0: 7, 1: 9, 2: 106}, [], None),
]
LONG = [({}, {0: 8}, [(3, 0, 700)], 768), ({}, {3: 700}, [], 1)]


def step_input(speculating, decoding, chunks):
    decodes, no_tokens = speculating | decoding, np.empty(0, np.int32)
    new = [slot for slot, start, _ in chunks if start == 0]
    return StepInput(
        [SlotSetup(slot, 0, no_tokens, Sampling(), state=4 - slot) for slot in new],
        np.empty((0, 4), np.int64),
        np.array(list(decodes), np.int64),
        np.array(list(decodes.values()), np.int64) + 1 + DRAFTS,
        len(speculating),
        DRAFTS,
        [PrefillChunk(slot, start, np.zeros(size, np.int32)) for slot, start, size in chunks],
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim", "taps", "dtype"),
    sizes(
        # The second stands in for the published sizes, which take the CUDA kernel.
        [(1, 2, 24, 20, 4, torch.float16)] + [(1, 2, 128, 128, 4, torch.float16)] * INTERPRETED,
        [
            (16, 32, 128, 128, 4, torch.bfloat16),
            (16, 48, 128, 128, 4, torch.bfloat16),
            (3, 9, 24, 40, 3, torch.float32),
        ],
    ),
)
def test_steps_in_a_row(cuda_bench, key_heads, heads, key_dim, value_dim, taps, dtype):
    bench = cuda_bench
    random, channels = (
        bench._replace(dtype=dtype).random,
        2 * key_heads * key_dim + heads * value_dim,
    )
    layer = DeltaNetParams(
        *(0, key_heads, heads, key_dim, value_dim),
        convolution=random(taps, channels, scale=0.5),
        decay_rate=torch.logspace(-3, 0.5, heads, device=bench.device),
        decay_bias=random(heads).float(),
        norm=Norm(1 + random(value_dim, scale=0.2), 1e-6),
    )
    layout = CacheLayout.of([ATTENTION.cache_spec], [layer.cache_spec])
    config = SimpleNamespace(device=bench.device, gpu=bench.gpu, dtype=dtype, cache_dtype=dtype)
    capacity = Capacity(4, 1024, 1, 1024, drafts=DRAFTS, states=5)
    sides = {gpu: DeviceState(layout, capacity, config) for gpu in (bench.gpu, None)}
    for state in sides.values():
        state.recurrent.states.fill_(torch.nan)
        state.recurrent.rings.fill_(torch.nan)

    for speculating, decoding, chunks, padded in sizes(STEPS, LONG):
        step, results = step_input(speculating, decoding, chunks), []
        packed, shape, fits = BatchPacker([ATTENTION], 132, 4).pack(step, [padded] * bool(padded))
        assert fits == bool(padded)
        qkvz, gates = (
            random(shape.tokens, channels + heads * value_dim),
            random(shape.tokens, 2 * heads),
        )
        for gpu, state in sides.items():
            state.apply(step)
            for slot, position in (speculating | decoding).items():
                state.last_position[slot] = position
            batch = state.batch(torch.from_numpy(packed).to(bench.device), shape)
            results.append(gated_delta_net(gpu, qkvz, gates, layer, batch)[: step.tokens])
        assert_near(*results, {torch.bfloat16: 0.03, torch.float16: 0.005}.get(dtype, 1e-4))
