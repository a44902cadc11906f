"""Races in attention that only a GPU can show, since the emulator keeps a thread's order."""

import pytest
import torch

from tests.gpu.compare import assert_near
from tests.gpu.test_attention_kernels import make_batch
from tgi_trtllm._embedded.kernels.attention import attend, store_kv
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_a_crowd_of_short_prompts_always_gets_the_same_result(bench, head_dim):
    """Their jobs are so short that a slot of the job ring is refilled as soon as it is released."""
    layer = AttentionParams(0, 32, 4, head_dim, head_dim**-0.5)
    batch, rows = make_batch(bench, layer, [(0, 125)] * 32 + [(125, 1)] * 96, None, bench.dtype)
    qkv = bench.random(rows, 40 * head_dim)
    store_kv(bench.gpu, qkv, layer, batch)
    first = attend(bench.gpu, qkv, layer, batch)
    assert_near(first, attend(None, qkv.float(), layer, batch), 0.01)
    for _ in range(3000):
        assert torch.equal(attend(bench.gpu, qkv, layer, batch), first)
