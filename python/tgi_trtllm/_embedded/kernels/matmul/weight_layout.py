"""A weight as the CUDA kernels take it. See `weight.cuh`."""

from typing import NamedTuple

import torch
from torch import Tensor

from tgi_trtllm._embedded.kernels.cuda.kernel import Constant
from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.operands import GLU_ALPHA, GLU_LIMIT, Glu, Weight

_BITS = {"dense": 16, "w8a8": 8, "fp8": 8, "int8": 8}


class Layout(NamedTuple):
    """All about a matmul's weight that its kernel is compiled for."""

    dtype: torch.dtype
    """Of the activations."""
    rows: int
    inputs: int
    glu: Glu | None
    encoding: str = "dense"
    scale_type: torch.dtype = torch.float32
    block: tuple[int, int] = (1, 2**30)

    @staticmethod
    def of(weight: Weight, dtype: torch.dtype, glu: Glu | None) -> "Layout":
        *_, rows, inputs = weight.shape
        if isinstance(weight, Tensor):
            return Layout(dtype, rows, inputs, glu)
        # CUDA has a type named int4.
        encoding = "int4_with_zeros" if weight.encoding == "int4" else weight.encoding
        return Layout(dtype, rows, inputs, glu, encoding, weight.scales.dtype, weight.block)

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.glu else self.rows

    @property
    def bits(self) -> int:
        return _BITS.get(self.encoding, 4)

    @property
    def row_bytes(self) -> int:
        return self.inputs * self.bits // 8

    def suits(self, gpu: Gpu) -> bool:
        """The kernels read 16 bytes at a time, and write four results."""
        is_aligned = self.row_bytes % 16 == 0 and self.outputs % 4 == 0
        return gpu.has_nvrtc and self.dtype.itemsize == 2 and is_aligned

    @property
    def constants(self) -> dict[str, Constant]:
        return {
            "DTYPE": self.dtype,
            "OUTPUTS": self.outputs,
            "INPUTS": self.inputs,
            "ENCODING": self.encoding,
            "SCALE_TYPE": self.scale_type,
            "BLOCK_ROWS": self.block[0],
            "BLOCK_COLUMNS": self.block[1],
            "GLU": self.glu or "no_glu",
            "GLU_ALPHA": GLU_ALPHA,
            "GLU_LIMIT": GLU_LIMIT,
        }


def tensors_of(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    return (weight, None, None, None) if isinstance(weight, Tensor) else weight.tensors
