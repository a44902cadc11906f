"""Paged attention on the GPU: one kernel for decode tiles and one for prefill tiles."""

from torch import Tensor

from tgi_trtllm._embedded.kernels.attention import cuda, wide
from tgi_trtllm._embedded.kernels.attention.decode import decode_attention
from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.attention.prefill import prefill_attention
from tgi_trtllm._embedded.kernels.attention.store import store_kv
from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.dispatch import Gpu

__all__ = ["attend", "store_kv"]


def attend(gpu: Gpu, qkv: Tensor, layer: AttentionParams, batch: Batch) -> Tensor:
    if wide.suits(gpu, layer, batch):
        queries = qkv.unflatten(1, (-1, layer.head_dim))[:, : layer.heads]
        return wide.attend(gpu, queries, None, layer, batch).flatten(1)
    output = qkv.new_empty(len(qkv), layer.heads * layer.head_dim)
    if batch.decode_tiled_tokens:
        decode = (
            cuda.decode_attention if cuda.suits_decode(gpu, qkv, layer, batch) else decode_attention
        )
        decode(gpu, qkv, layer, batch, output)
    if batch.prefill_tiles is not None:
        is_causal = batch.ahead is None or not layer.bidirectional
        suits_cuda = is_causal and cuda.suits_prefill(gpu, qkv, layer)
        prefill = cuda.prefill_attention if suits_cuda else prefill_attention
        prefill(gpu, qkv, layer, batch, batch.prefill_tiles, output)
    return output
