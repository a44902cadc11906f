"""The kernels in Triton, with cuBLAS for the products of large batches."""

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.attention import decode as attention
from tgi_trtllm._embedded.kernels.attention import prefill as prompt
from tgi_trtllm._embedded.kernels.kv_store.triton import store
from tgi_trtllm._embedded.kernels.launch import Gpu
from tgi_trtllm._embedded.kernels.matmul import gemv as thin
from tgi_trtllm._embedded.kernels.matmul import w8a16 as mixed
from tgi_trtllm._embedded.kernels.ngram import triton as ngram
from tgi_trtllm._embedded.kernels.norm_act import triton as rows
from tgi_trtllm._embedded.kernels.operands import (
    FP8,
    Attention,
    Batch,
    Linear,
    Norm,
    Quantized,
    Residual,
    SamplerInput,
    SamplerOutput,
)
from tgi_trtllm._embedded.kernels.reference import Kernels
from tgi_trtllm._embedded.kernels.sample import triton as sample

_ROW_SCALED_FROM = 257
"""Below this many rows, an unscaled FP8 product and a pass that scales it beat the product that
applies row and column scales itself."""


class CudaKernels(Kernels):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._one = torch.ones((), device=gpu.device)

    def normalize(self, stream: Residual, norm: Norm) -> Tensor:
        return rows.normalize(self._gpu, stream, norm)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        if thin.takes(len(x), linear):
            return thin.product(self._gpu, x, linear)
        if linear.scale is None:
            return super().linear(x, linear)
        return self._fp8_product(Residual(x), linear)

    def project(self, stream: Residual, norm: Norm, linear: Linear) -> Tensor:
        if thin.takes(len(stream.value), linear):
            return thin.product(self._gpu, stream.settle(), linear, norm=norm)
        if linear.scale is None:
            return super().project(stream, norm, linear)
        return self._fp8_product(stream, linear, norm)

    def accumulate(self, stream: Residual, x: Tensor, linear: Linear) -> None:
        if thin.takes(len(x), linear):
            thin.product(self._gpu, x, linear, add_to=stream.settle())
        else:
            super().accumulate(stream, x, linear)

    def feed_forward(self, stream: Residual, norm: Norm, gate_up: Linear, down: Linear) -> None:
        if thin.takes(len(stream.value), gate_up):
            x = thin.product(self._gpu, stream.settle(), gate_up, norm=norm, gated=True)
            self.accumulate(stream, x, down)
            return
        both = self.project(stream, norm, gate_up)
        if down.scale is None:
            self.accumulate(stream, rows.gate(self._gpu, both), down)
        else:
            stream.pending = self._fp8_product(Residual(both), down, gated=True)

    def store(self, qkv: Tensor, layer: Attention, batch: Batch) -> None:
        store(self._gpu, qkv, layer, batch)

    def attend(self, qkv: Tensor, layer: Attention, batch: Batch) -> Tensor:
        output = qkv.new_empty(len(qkv), layer.heads * layer.head_dim)
        if batch.decode_tiled_tokens:
            attention.decode_attention(self._gpu, qkv, layer, batch, output)
        if batch.blocks is not None:
            prompt.prefill_attention(self._gpu, qkv, layer, batch, batch.blocks, output)
        return output

    def draw(self, logits: Tensor, draw: SamplerInput) -> SamplerOutput:
        return sample.draw(logits, draw)

    def draft_ngrams(
        self,
        history: Tensor,
        table: Tensor,
        slots: Tensor,
        last_position: Tensor,
        next_tokens: Tensor,
    ) -> None:
        ngram.draft(history, table, slots, last_position, next_tokens)

    def _fp8_product(
        self, stream: Residual, linear: Linear, norm: Norm | None = None, *, gated: bool = False
    ) -> Tensor:
        gpu, dtype = self._gpu, stream.value.dtype
        if linear.quantizes(len(stream.value)):
            return self._cublas(rows.quantize(gpu, stream, FP8, norm, gated=gated), linear, dtype)
        x = rows.quantize(gpu, stream, torch.float16, norm, gated=gated)
        sums = mixed.product(gpu, x.values, linear.weight)
        return rows.rescale(gpu, sums, x.scale, linear, dtype)

    def _cublas(self, x: Quantized, linear: Linear, dtype: torch.dtype) -> Tensor:
        weight, scale = linear.weight.T, linear.scale
        row_scaled = self._gpu.is_hopper and dtype == torch.bfloat16
        if scale is not None and row_scaled and len(x.values) >= _ROW_SCALED_FROM:
            scales = x.scale[:, None], scale[None, :]
            return torch._scaled_mm(
                x.values, weight, *scales, linear.bias, out_dtype=dtype, use_fast_accum=True
            )
        product = torch._scaled_mm(
            x.values, weight, self._one, self._one, out_dtype=torch.float32, use_fast_accum=True
        )
        return rows.rescale(self._gpu, product[None], x.scale, linear, dtype)
