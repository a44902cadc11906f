"""Launches `mma_decode.cu` and `wgmma_prefill.cu`, which take the common head sizes in 16 bits."""

from functools import cache
from math import gcd

import torch
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.kernels.attention.params import PREFILL_TILE, AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch, rows_between_heads
from tgi_trtllm._embedded.kernels.cuda.kernel import Argument, Constant, Kernel
from tgi_trtllm._embedded.kernels.cuda.tensor_map import TensorMap
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.operands import FP8

_PREFILL_KEYS = {64: 128, 128: 128, 256: 64}
"""For each pass, by head size."""
_CLUSTER = 2
"""Heads that share their copies. Clusters of four would leave multiprocessors over."""
FEW_TILES = PREFILL_TILE
"""Up to here, every block looks at all tiles, to find an equal share of their contexts. It is
where batches change their shape too, so start-up takes both kernels."""
_TILE_QUERIES = 16
MAX_GRID_HEIGHT = 65_535
_DECODE_BLOCKS, _DECODE_WARPS = 2, 4
"""On each multiprocessor, and in each block."""
_RING_BYTES = 8192
"""For each warp."""


def suits_prefill(gpu: Gpu, qkv: Tensor, layer: AttentionParams) -> bool:
    return gpu.has_wgmma and qkv.itemsize == 2 and layer.head_dim in _PREFILL_KEYS


def suits_decode(gpu: Gpu, qkv: Tensor, layer: AttentionParams, batch: Batch) -> bool:
    """Only measured on Hopper, though it needs none of its instructions."""
    head_bytes = layer.head_dim * batch.layer_cache(layer.layer).entries.itemsize
    fits = head_bytes >= 128 and layer.decode_tile_queries == _TILE_QUERIES
    return suits_prefill(gpu, qkv, layer) and fits and len(batch.decode_tiles) <= MAX_GRID_HEIGHT


def prefill_attention(
    gpu: Gpu, qkv: Tensor, layer: AttentionParams, batch: Batch, tiles: Tensor, output: Tensor
) -> None:
    constants = _constants(qkv, layer, batch) | {"ROUNDED_FROM": layer.rounded_from}
    constants["CLUSTER"] = cluster = gcd(layer.heads // layer.kv_heads, _CLUSTER)
    kernel = _prefill_kernel(gpu, layer.head_dim, **constants)
    pages = pages_of(batch.layer_cache(layer.layer).entries)
    blocks = min(layer.heads * len(tiles), gpu.processors // cluster * cluster)
    arguments = _arguments(qkv, layer, batch, tiles, output)
    kernel((blocks, 1), *arguments, len(tiles), _arrivals(qkv.device, 1), pages)


def decode_attention(
    gpu: Gpu, qkv: Tensor, layer: AttentionParams, batch: Batch, output: Tensor
) -> None:
    tiles, entries = batch.decode_tiles, batch.layer_cache(layer.layer).entries
    heads, splits = layer.kv_heads, min(batch.kv_splits, MAX_GRID_HEIGHT // len(tiles))
    arrivals: Tensor | None
    if len(tiles) <= FEW_TILES:
        arrivals = _arrivals(qkv.device, heads)
        shares = -(-gpu.processors * _DECODE_BLOCKS // heads)
        height = len(tiles) + shares
        partial_rows = height * heads * _TILE_QUERIES
    else:
        shares, height, arrivals, partial_rows = 0, len(tiles) * splits, None, 0
        if splits > 1:
            arrivals = qkv.new_zeros(len(tiles), heads, dtype=torch.int32)
            partial_rows = batch.decode_tiled_tokens * layer.heads * splits
    parts = qkv.new_empty(partial_rows, layer.head_dim, dtype=torch.float32)
    constants = _constants(qkv, layer, batch) | {"SHARES": shares}
    _decode_kernel(gpu, layer.head_dim, entries.itemsize, **constants)(
        (heads, height), *_arguments(qkv, layer, batch, tiles, output), len(tiles), splits,
        batch.split_size, parts, parts.new_empty(partial_rows), arrivals,
    )  # fmt: skip


def pages_of(entries: Tensor) -> TensorMap:
    """A box is 128 bytes of each row of a page."""
    return TensorMap.of(entries.view(torch.uint8).flatten(0, 1), (1, PAGE_SIZE, 128))


def _constants(qkv: Tensor, layer: AttentionParams, batch: Batch) -> dict[str, Constant]:
    return {
        "DTYPE": qkv.dtype,
        "FP8_CACHE": batch.layer_cache(layer.layer).entries.dtype == FP8,
        "HEADS": layer.heads,
        "KV_HEADS": layer.kv_heads,
        "HEAD_DIM": layer.head_dim,
        "PAGE_SIZE": PAGE_SIZE,
        "WINDOW": layer.window or 0,
        "SOFTCAP": float(layer.softcap),
        "STRIDE": qkv.shape[1],
        "QUERY_STEP": layer.query_step,
    }


def _arguments(
    qkv: Tensor, layer: AttentionParams, batch: Batch, tiles: Tensor, output: Tensor
) -> tuple[Argument, ...]:
    entries, block_table, _ = batch.layer_cache(layer.layer)
    key_scale, value_scale = layer.cache_scales(entries)
    tensors = qkv, entries, layer.sinks, output, block_table, tiles, batch.slots, batch.positions
    scales = float(layer.scale * key_scale), float(value_scale)
    return *tensors, rows_between_heads(entries), block_table.shape[1], *scales


@cache
def _prefill_kernel(gpu: Gpu, head_dim: int, **constants: Constant) -> Kernel:
    keys, slots = _PREFILL_KEYS[head_dim], 3 if head_dim <= 128 else 2
    constants |= {"KEYS": keys, "SLOTS": slots}
    # The TMA pads a row to 128 bytes. FP8 values are there twice, as they came and widened.
    key_bytes = 2 * max(head_dim, 128) + 2 * head_dim if constants["FP8_CACHE"] else 4 * head_dim
    shared_bytes = (2 * head_dim + 4) * PREFILL_TILE + slots * (keys * key_bytes + 48) + 40
    widths = tuple({keys, head_dim})
    return Kernel(gpu, "attention/wgmma_prefill.cu", constants, 3 * 128, shared_bytes, widths)


@cache
def _decode_kernel(gpu: Gpu, head_dim: int, itemsize: int, **constants: Constant) -> Kernel:
    page_bytes = PAGE_SIZE * head_dim * itemsize
    slots = 2 * max(_RING_BYTES // (2 * page_bytes), 1)
    constants |= {"SLOTS": slots, "RESIDENT": _DECODE_BLOCKS, "MAX_TILES": FEW_TILES}
    warp_bytes = max(slots * page_bytes, 4 * _TILE_QUERIES * head_dim) + 4 * _TILE_QUERIES
    shared_bytes = _DECODE_WARPS * warp_bytes + 16
    return Kernel(gpu, "attention/mma_decode.cu", constants, 32 * _DECODE_WARPS, shared_bytes)


@cache
def _arrivals(device: torch.device, kv_heads: int) -> Tensor:
    """Counts each decode tile's finished splits, or prefill's jobs. Kernels leave it zero."""
    return torch.zeros(FEW_TILES, kv_heads, dtype=torch.int32, device=device)
