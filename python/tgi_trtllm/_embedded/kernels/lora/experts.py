"""An experts' matmul without the GLU or the sum that the MoE kernels fuse into theirs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.lora.operands import MAX_UNGROUPED, NONE, SMALL_TILE, tile_size
from tgi_trtllm._embedded.kernels.matmul.sizes import most_tiles
from tgi_trtllm._embedded.kernels.matmul.weight_tiles import load_tile, weight_arguments
from tgi_trtllm._embedded.kernels.operands import Weight

_OUTPUTS = 64
_PASS_BYTES = 256


def project_experts(
    gpu: Gpu, x: Tensor, experts: Tensor, weight: Weight, bias: Tensor | None
) -> Tensor:
    (count, outputs, inputs), assignments = weight.shape, experts.numel()
    members, rows, size = experts.flatten(), None, SMALL_TILE
    if assignments > MAX_UNGROUPED:
        size = tile_size(len(experts)) if x.itemsize == 2 else SMALL_TILE
        members, rows = _group(members, count, size)
    y = x.new_empty(assignments, outputs)
    tensors, constants = weight_arguments(gpu, weight)
    _project[len(members), -(-outputs // _OUTPUTS)](
        x, *tensors, bias, members, rows, y, assignments // len(x), outputs, inputs, size,
        _OUTPUTS, _PASS_BYTES // x.itemsize, *constants, num_stages=3,
    )  # fmt: skip
    return y


def _group(experts: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """Each tile's expert and rows. The shapes do not depend on the routing."""
    device = experts.device
    ordered, order = experts.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(count + 1, device=device))
    tiles = (starts.diff() + size - 1) // size
    ends = tiles.cumsum(0)
    tile = torch.arange(most_tiles(len(experts), count, size), device=device)
    members = torch.searchsorted(ends, tile, right=True).clamp_(max=count - 1)
    firsts = starts[members] + (tile - (ends - tiles)[members]) * size
    places = firsts[:, None] + torch.arange(size, device=device)
    past = places >= starts[members + 1, None]
    rows = order[places.clamp_(max=len(order) - 1)].masked_fill_(past, NONE)
    return members.masked_fill_(past[:, 0], NONE).int(), rows


@triton.jit
def _project(
    x, weight, scales, zeros, row_scales, bias, members, rows, y,
    READERS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr,
    TILE: tl.constexpr, PASS: tl.constexpr, ENCODING: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    expert = tl.load(members + tile)
    if expert < 0:
        return
    if rows is None:
        row = tl.where(tl.arange(0, ROWS) == 0, tile, -1).to(tl.int64)[:, None]
    else:
        row = tl.load(rows + tile * ROWS + tl.arange(0, ROWS))[:, None]
    outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)
    weight_rows = expert * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)
    total = tl.zeros([ROWS, TILE], tl.float32)
    for start in range(0, INPUTS, PASS):
        columns = start + tl.arange(0, PASS)[None, :]
        v = tl.load(x + row // READERS * INPUTS + columns, (row >= 0) & (columns < INPUTS), 0.0)
        w = load_tile(
            weight, scales, zeros, row_scales, weight_rows, start, INPUTS, PASS, ENCODING,
            BLOCK_ROWS, BLOCK_COLUMNS, "",
        )  # fmt: skip
        total = tl.dot(v, w.to(v.dtype).T, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + weight_rows).to(tl.float32)[None, :]
    inside = (row >= 0) & (outputs < OUTPUTS)[None, :]
    tl.store(y + row * OUTPUTS + outputs[None, :], total.to(y.dtype.element_ty), inside)
