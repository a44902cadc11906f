"""A step's inputs in one launch, where PyTorch takes a dozen."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.prepare_inputs.reference import PLACEHOLDER_ID, Tables

_BLOCK = 128


def prepare_inputs(
    gpu: Gpu, given: Tensor, slots: Tensor, offsets: Tensor, tables: Tables
) -> tuple[Tensor, Tensor, Tensor]:
    count, block_tables = len(given), tables.cache.block_tables
    tokens, positions = given.new_empty(count), given.new_empty(count)
    slot_mappings = given.new_empty(len(block_tables), count)
    _prepare[(-(-count // _BLOCK),)](
        given, slots, offsets, *tables[:3], block_tables, tokens, positions, slot_mappings, count,
        tables.history.stride(0), *block_tables.stride()[:2], tables.next_tokens.stride(0),
        len(block_tables), PLACEHOLDER_ID, PAGE_SIZE, _BLOCK,
    )  # fmt: skip
    return tokens, positions, slot_mappings


@triton.jit(
    do_not_specialize=["count", "history_stride", "group_stride", "table_stride", "next_stride"]
)
def _prepare(
    given, slots, offsets, last_position, next_tokens, history, block_tables, tokens, positions,
    slot_mappings, count, history_stride, group_stride, table_stride, next_stride,
    GROUPS: tl.constexpr, PLACEHOLDER: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    token, slot = tl.load(given + index, inside, 0), tl.load(slots + index, inside, 0)
    offset, decodes = tl.load(offsets + index, inside, 0), token == PLACEHOLDER
    position = offset + tl.load(last_position + slot, decodes, 0)
    token = tl.where(decodes, tl.load(next_tokens + slot * next_stride + offset, decodes), token)
    tl.store(tokens + index, token, inside)
    tl.store(positions + index, position, inside)
    tl.store(history + slot * history_stride + position, token.to(tl.int32), inside)
    entries = block_tables + slot * table_stride + position // PAGE
    for group in tl.static_range(GROUPS):
        page = tl.load(entries + group * group_stride.to(tl.int64), inside).to(tl.int64)
        tl.store(slot_mappings + group * count + index, page * PAGE + position % PAGE, inside)
