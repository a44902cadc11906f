"""Launches `wgmma_wide.cu`, which takes MLA's latents and Gemma 4's heads of 512, in 16 bits."""

from functools import cache

import torch
from torch import Tensor

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.kernels.attention.cuda import FEW_TILES, MAX_GRID_HEIGHT, pages_of
from tgi_trtllm._embedded.kernels.attention.decode import merge_splits
from tgi_trtllm._embedded.kernels.attention.params import PREFILL_TILE, AttentionParams
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.cuda.kernel import Constant, Kernel
from tgi_trtllm._embedded.kernels.dispatch import Gpu

_VALUE_DIM = 512
_CHANNELS = (_VALUE_DIM, 0), (_VALUE_DIM, 64)
"""Of a value, and the further ones of a key."""
_ROWS = _KEYS = 64
"""Of a block, and of a pass."""


def suits(gpu: Gpu, layer: AttentionParams, batch: Batch, rotated_dim: int = 0) -> bool:
    """`rotated_dim` is MLA's."""
    return (
        gpu.has_wgmma
        and (layer.head_dim - rotated_dim, rotated_dim) in _CHANNELS
        and batch.cache.pool.itemsize == 2
        and not (layer.window or layer.gated or layer.bidirectional)
        and layer.sinks is None
        and len(batch.decode_tiles) <= MAX_GRID_HEIGHT
    )


def attend(
    gpu: Gpu, queries: Tensor, rotated: Tensor | None, layer: AttentionParams, batch: Batch
) -> Tensor:
    """`queries` are [tokens, heads, a value's channels], and `rotated` has MLA's further ones."""
    output = queries.new_empty(queries.shape)
    entries, block_table, _ = batch.layer_cache(layer.layer)

    def launch(tiles: Tensor, splits: int, parts: Tensor, weights: Tensor | None) -> None:
        is_prefill = weights is None
        tile_tokens = PREFILL_TILE if is_prefill else layer.decode_tile_tokens
        width = layer.kv_heads * -(-tile_tokens * layer.heads // layer.kv_heads // _ROWS)
        shares = 0 if is_prefill or len(tiles) > FEW_TILES else max(gpu.processors // width, 1)
        kernel = _kernel(
            gpu, layer.head_dim, DTYPE=queries.dtype, HEADS=layer.heads, KV_HEADS=layer.kv_heads,
            SOFTCAP=float(layer.softcap), PREFILL=is_prefill, TILE_TOKENS=tile_tokens,
            SHARES=shares,
        )  # fmt: skip
        height = len(tiles) * splits
        kernel(
            (width, min(height, len(tiles) + shares) if shares else height),
            queries, *queries.stride()[:2],
            rotated, *(rotated.stride()[:2] if rotated is not None else (0, 0)),
            parts, weights, block_table, tiles, batch.slots, batch.positions, block_table.shape[1],
            float(layer.scale), len(tiles), splits, pages_of(entries),
        )  # fmt: skip

    if tiled := batch.decode_tiled_tokens:
        splits = min(batch.kv_splits, MAX_GRID_HEIGHT // len(batch.decode_tiles))
        parts = output if splits == 1 else output.new_empty(tiled, layer.heads, splits, _VALUE_DIM)
        weights = output.new_empty(tiled, layer.heads, splits, dtype=torch.float32)
        launch(batch.decode_tiles, splits, parts, weights)
        if splits > 1:
            merge_splits(gpu, parts, weights, output)
    if batch.prefill_tiles is not None:
        launch(batch.prefill_tiles, 1, output, None)
    return output


@cache
def _kernel(gpu: Gpu, key_dim: int, **constants: Constant) -> Kernel:
    constants |= {"FP8_CACHE": False, "WINDOW": 0, "PAGE_SIZE": PAGE_SIZE, "MAX_TILES": FEW_TILES}
    constants["ROTATED"] = key_dim - _VALUE_DIM
    # The queries, two slots of the cache's entries, a pass's softmax, and the barriers.
    shared_bytes = 2 * key_dim * (_ROWS + 2 * _KEYS) + _ROWS * (2 * _KEYS + 32) + 48
    widths = _KEYS, _VALUE_DIM // 2
    return Kernel(gpu, "attention/wgmma_wide.cu", constants, 3 * 128, shared_bytes, widths)
