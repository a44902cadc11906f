"""LoRA on the GPU, in two launches: shrink (A x, with the norm before it) and expand (B, with the
addition and the GLU after it). A small batch makes both all latency, so each loads what it can
while the kernel before still runs, and the shrink is split over the inputs."""

from math import gcd

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.launch import wait_for_inputs
from tgi_trtllm._embedded.kernels.lora.experts import project_experts
from tgi_trtllm._embedded.kernels.lora.operands import (
    COLUMNS,
    SMALL_TILE,
    Factors,
    Tiles,
    tile_size,
)
from tgi_trtllm._embedded.kernels.norm_act.triton import apply_glu
from tgi_trtllm._embedded.kernels.operands import Glu, Normed

__all__ = ["add_low_rank", "project_experts"]

_MAX_RANK_BLOCK = 64
_SMALL_SPLITS, _LARGE_SPLITS = 16, 4


def add_low_rank(
    gpu: Gpu,
    y: Tensor,
    x: Tensor | Normed,
    factors: Factors,
    tiles: Tiles,
    *,
    glu: Glu | None = None,
    x_is_old: bool = False,
) -> Tensor:
    x, norm = (x.stream.settle(), x.norm) if isinstance(x, Normed) else (x, None)
    a, b, (rows, outputs) = factors.a, factors.b, y.shape
    (ranks, inputs), rank = a.shape[2:], b.shape[3]
    size = SMALL_TILE if tiles.rows is None else tiles.rows.shape[1]
    block = min(rank, _MAX_RANK_BLOCK)
    is_narrow = size + block <= 2 * SMALL_TILE
    each_pass = (512 if is_narrow else 256) // x.itemsize
    most_splits = _SMALL_SPLITS if tile_size(rows) == SMALL_TILE else _LARGE_SPLITS
    share = -(-inputs // (most_splits * each_pass)) * each_pass
    splits = -(-inputs // share)
    sums = x.new_empty(splits, rows, ranks, dtype=torch.float32)
    squares = x.new_empty(splits, rows, dtype=torch.float32) if norm else None

    _shrink[len(tiles.slots), ranks // block, splits](
        x, norm and norm.weight, a, *tiles, sums, squares, rows, a.stride(0), _member_stride(a),
        rows // len(x), inputs, ranks, share, size, block, each_pass, x_is_old,
        num_stages=3 if is_narrow else 2, **gpu.pdl,
    )  # fmt: skip
    output = y.new_empty(rows, outputs // 2) if glu else y
    _expand[len(tiles.slots), len(factors.column_tiles) // (2 if glu else 1)](
        sums, squares, b, *tiles, factors.column_tiles, y, output, rows, norm.eps if norm else 0.0,
        b.stride(0), _member_stride(b), inputs, outputs, rank, ranks, splits, size, block, COLUMNS,
        gcd(COLUMNS, *factors.widths), glu, num_warps=4 if size == SMALL_TILE else 8, **gpu.pdl,
    )  # fmt: skip
    return output


def _member_stride(weights: Tensor) -> int:
    return weights.stride(1) if weights.shape[1] > 1 else 0


@triton.jit
def _find_tile(
    slots, rows, members, slot_stride,
    MEMBER_STRIDE: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Its slot, its rows, and where its weights begin."""
    tile = tl.program_id(0)
    # The host makes the tiles of whole tokens. The kernel before may have made any others.
    if members is not None:
        wait_for_inputs(PDL)
    slot = tl.load(slots + tile)
    start = slot.to(tl.int64) * slot_stride
    if members is not None:
        start += tl.load(members + tile).to(tl.int64) * MEMBER_STRIDE
    if rows is None:
        row = tl.where(tl.arange(0, ROWS) == 0, tile, -1)
    else:
        row = tl.load(rows + tile * ROWS + tl.arange(0, ROWS))
    return slot, row.to(tl.int64), start


@triton.jit(do_not_specialize=["count"])
def _shrink(
    x, norm_weight, a, slots, rows, members, sums, squares, count, slot_stride,
    MEMBER_STRIDE: tl.constexpr, READERS: tl.constexpr, INPUTS: tl.constexpr, RANKS: tl.constexpr,
    SHARE: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PASS: tl.constexpr,
    X_IS_OLD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    # Before it waits, the expand reads only weights and tiles. So it may start at once.
    if PDL:
        gdc_launch_dependents()
    slot, row, start = _find_tile(slots, rows, members, slot_stride, MEMBER_STRIDE, ROWS, PDL)
    if slot < 0:
        wait_for_inputs(PDL)
        return
    ranks = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    weights = a + start + ranks[:, None] * INPUTS
    values = x + (row // READERS)[:, None] * INPUTS
    real = (row >= 0)[:, None]
    columns = tl.program_id(2) * SHARE + tl.arange(0, PASS)[None, :]
    w = _load_a(weights, norm_weight, columns, INPUTS)
    if not X_IS_OLD:
        wait_for_inputs(PDL)

    v = tl.load(values + columns, real & (columns < INPUTS), 0.0)
    total = tl.dot(v, w.T, input_precision="ieee")
    square = v.to(tl.float32) * v.to(tl.float32)
    for offset in range(PASS, SHARE, PASS):
        later = columns + offset
        more = tl.load(values + later, real & (later < INPUTS), 0.0)
        more_weights = _load_a(weights, norm_weight, later, INPUTS)
        total = tl.dot(more, more_weights.T, total, input_precision="ieee")
        if squares is not None:
            square += more.to(tl.float32) * more.to(tl.float32)
    if X_IS_OLD:
        wait_for_inputs(PDL)
    targets = tl.program_id(2) * count + row
    tl.store(sums + targets[:, None] * RANKS + ranks[None, :], total, real)
    if squares is not None:  # noqa: SIM102 - The first is settled as it compiles.
        if tl.program_id(1) == 0:
            tl.store(squares + targets, tl.sum(square, axis=1), row >= 0)


@triton.jit
def _load_a(weights, norm_weight, columns, INPUTS: tl.constexpr):
    """The norm's weight goes into A, since the stream times it could overflow float16."""
    w = tl.load(weights + columns, columns < INPUTS, 0.0)
    if norm_weight is not None:
        gain = tl.load(norm_weight + columns, columns < INPUTS, 0.0)
        w = (w.to(tl.float32) * gain.to(tl.float32)).to(weights.dtype.element_ty)
    return w


@triton.jit(do_not_specialize=["count"])
def _expand(
    sums, squares, b, slots, rows, members, column_tiles, y, output, count, eps, slot_stride,
    MEMBER_STRIDE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, RANK: tl.constexpr,
    RANKS: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr, ALIGNMENT: tl.constexpr, GLU: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    slot, row, start = _find_tile(slots, rows, members, slot_stride, MEMBER_STRIDE, ROWS, PDL)
    # The base model's rows need the GLU too.
    if (slot if GLU is None else tl.max(row)) < 0:
        wait_for_inputs(PDL)
        return
    module = tl.load(column_tiles + 3 * tl.program_id(1))
    first = tl.multiple_of(tl.load(column_tiles + 3 * tl.program_id(1) + 1), ALIGNMENT)
    end = tl.multiple_of(tl.load(column_tiles + 3 * tl.program_id(1) + 2), ALIGNMENT)
    columns = first + tl.arange(0, COLUMNS)
    inside = columns < end
    weights = b + start + columns[:, None] * RANK + tl.arange(0, BLOCK)[None, :]
    has_weights = (columns < tl.where(slot < 0, 0, end))[:, None]
    w = tl.load(weights, has_weights, 0.0)
    if GLU is not None:
        up_weights = weights + OUTPUTS // 2 * RANK
        up_w = tl.load(up_weights, has_weights, 0.0)
    wait_for_inputs(PDL)

    real = (row >= 0)[:, None] & inside[None, :]
    adapted = tl.minimum(row, slot) >= 0
    sources = y + row[:, None] * OUTPUTS + columns[None, :]
    total = tl.load(sources, real, 0.0).to(tl.float32)
    if GLU is not None:
        up = tl.load(sources + OUTPUTS // 2, real, 0.0).to(tl.float32)
    scale = tl.full([ROWS], 1.0, tl.float32)
    if squares is not None:
        square = tl.zeros([ROWS], tl.float32)
        for split in tl.static_range(SPLITS):
            square += tl.load(squares + split * count + row, adapted, 1.0)
        scale = tl.rsqrt(square / INPUTS + eps)
    shrunk = sums + row[:, None] * RANKS + module * RANK + tl.arange(0, BLOCK)[None, :]
    stride = count * RANKS
    for offset in tl.static_range(0, RANK, BLOCK):
        if offset > 0:
            w = tl.load(weights + offset, has_weights, 0.0)
        total = _add_product(total, shrunk + offset, stride, adapted, scale, w, SPLITS)
        if GLU is not None:
            if offset > 0:
                up_w = tl.load(up_weights + offset, has_weights, 0.0)
            up = _add_product(up, shrunk + RANK + offset, stride, adapted, scale, up_w, SPLITS)
    if GLU is not None:
        total = apply_glu(total, up, GLU)
        sources = output + row[:, None] * (OUTPUTS // 2) + columns[None, :]
    tl.store(sources, total.to(output.dtype.element_ty), real)


@triton.jit
def _add_product(total, shrunk, stride, adapted, scale, w, SPLITS: tl.constexpr):
    h = tl.load(shrunk, adapted[:, None], 0.0)
    for split in tl.static_range(1, SPLITS):
        h += tl.load(shrunk + split * stride, adapted[:, None], 0.0)
    return tl.dot((h * scale[:, None]).to(w.dtype), w.T, total, input_precision="ieee")
