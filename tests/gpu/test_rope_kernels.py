"""The RoPE pass against transformers' function, in float32 on the same values."""

import pytest
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from tests.gpu.compare import assert_near, needs_kernels
from tgi_trtllm._embedded.kernels.rope import rotate

pytestmark = needs_kernels


@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "size", "width"), [(1, 32, 4, 128, 128), (5, 9, 9, 80, 20)]
)
def test_rotate(bench, tokens, heads, kv_heads, size, width):
    both = bench.random(tokens, heads + kv_heads, size).split((heads, kv_heads), dim=1)
    angles = bench.random(2, tokens, width)
    expected = apply_rotary_pos_emb(*(x.float() for x in (*both, *angles)))
    for actual, wanted in zip(rotate(bench.gpu, *both, *angles), expected, strict=True):
        assert_near(actual, wanted, 0.005)
