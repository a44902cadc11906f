"""FP8 (E4M3) weights with a scale for each block. Activations are never rounded."""

from dataclasses import dataclass

from torch import Tensor

from tgi_trtllm._embedded.kernels.batch import Batch
from tgi_trtllm._embedded.kernels.matmul import block_scaled_gemm, gemv
from tgi_trtllm._embedded.kernels.matmul.reference import DEQUANTIZED_FROM, W8A16_TILE_TOKENS
from tgi_trtllm._embedded.kernels.operands import Activations, BlockScaled, Glu, Residual, source_of
from tgi_trtllm._embedded.weights.linear import Linear


@dataclass(frozen=True)
class BlockFp8Linear(Linear):
    weight: BlockScaled
    bias: Tensor | None

    kernel_sizes = (1, 2, W8A16_TILE_TOKENS + 1, 2 * W8A16_TILE_TOKENS + 1, DEQUANTIZED_FROM)

    def __call__(self, x: Activations, batch: Batch) -> Tensor:
        matmul = gemv if _is_gemv(x) else block_scaled_gemm
        return matmul(batch.gpu, x, self.weight, self.bias)

    def gated(self, x: Activations, glu: Glu, batch: Batch) -> Activations:
        if _is_gemv(x):
            return gemv(batch.gpu, x, self.weight, self.bias, glu=glu)
        return super().gated(x, glu, batch)

    def add_to(self, stream: Residual, x: Activations, batch: Batch) -> None:
        if _is_gemv(x):
            gemv(batch.gpu, x, self.weight, self.bias, add_to=stream.settle())
        else:
            super().add_to(stream, x, batch)


def _is_gemv(x: Activations) -> bool:
    return len(source_of(x)) == 1
