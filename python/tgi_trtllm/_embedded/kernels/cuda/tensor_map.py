"""Describes a tensor to Hopper's Tensor Memory Accelerator (TMA), which copies boxes of it."""

import ctypes
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

_RANK = 4
_BYTES = 128


class TensorMap(NamedTuple):
    """Sizes are innermost first. A box is swizzled by its rows' length, and is zero outside."""

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    box: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor, box: tuple[int, ...]) -> "TensorMap":
        """`box` is in the tensor's order, and its rows have 32, 64 or 128 bytes."""
        spare = (1,) * (_RANK - tensor.ndim)
        strides = [stride * tensor.itemsize for stride in tensor.stride()[-2::-1]]
        return TensorMap(
            tensor.data_ptr(),
            (*tensor.shape[::-1], *spare),
            (*strides, *strides[-1:] * len(spare)),
            (*box[::-1], *spare),
            tensor.dtype,
        )


@lru_cache(maxsize=4096)
def encode(map: TensorMap) -> ctypes.Array[ctypes.c_char]:
    """As a kernel's parameter."""
    from cuda.bindings import driver

    dtype = str(map.dtype).removeprefix("torch.").upper()
    row_bytes = map.box[0] * map.dtype.itemsize
    status, encoded = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"),
        _RANK,
        map.address,
        [driver.cuuint64_t(size) for size in map.sizes],
        [driver.cuuint64_t(stride) for stride in map.strides],
        [driver.cuuint32_t(size) for size in map.box],
        [driver.cuuint32_t(1)] * _RANK,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{row_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status:
        raise RuntimeError(f"CUDA refused {map} with {status!r}")
    return ctypes.create_string_buffer(ctypes.string_at(encoded.getPtr(), _BYTES), _BYTES)
