"""Rotates queries and keys in one launch, where PyTorch takes ten."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import power_of_two, wait_for_inputs

_HEADS_PER_PROGRAM = 8


def rotate(
    gpu: Gpu, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    queries, keys, cos, sin = (one.contiguous() for one in (queries, keys, cos, sin))
    (tokens, heads, size), kv_heads = queries.shape, keys.shape[1]
    outputs = torch.empty_like(queries), torch.empty_like(keys)
    _rotate[tokens, -(-max(heads, kv_heads) // _HEADS_PER_PROGRAM)](
        queries, keys, cos, sin, *outputs, heads, kv_heads, size, cos.shape[1], power_of_two(size),
        _HEADS_PER_PROGRAM, **gpu.pdl,
    )  # fmt: skip
    return outputs


@triton.jit
def _rotate(
    queries, keys, cosines, sines, new_queries, new_keys,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    lane = tl.arange(0, BLOCK)[None, :]
    wait_for_inputs(PDL)

    cos = tl.load(cosines + token * WIDTH + lane, lane < WIDTH, 1.0).to(tl.float32)
    sin = tl.load(sines + token * WIDTH + lane, lane < WIDTH, 0.0).to(tl.float32)
    sin = tl.where(lane < WIDTH // 2, -sin, sin)
    query = _rotated(queries, token, head, lane, cos, sin, HEADS, SIZE, WIDTH)
    key = _rotated(keys, token, head, lane, cos, sin, KV_HEADS, SIZE, WIDTH)
    in_head = lane < SIZE
    tl.store(new_queries + (token * HEADS + head) * SIZE + lane, query, (head < HEADS) & in_head)
    tl.store(new_keys + (token * KV_HEADS + head) * SIZE + lane, key, (head < KV_HEADS) & in_head)


@triton.jit
def _rotated(
    source, token, head, lane, cos, sin,
    HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = source + (token * HEADS + head) * SIZE
    own = tl.load(row + lane, (head < HEADS) & (lane < SIZE), 0.0)
    other = tl.load(row + (lane + WIDTH // 2) % WIDTH, (head < HEADS) & (lane < WIDTH), 0.0)
    return (own.to(tl.float32) * cos + other.to(tl.float32) * sin).to(source.dtype.element_ty)
