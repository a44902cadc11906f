"""Matmuls with dense, FP8 and block-scaled weights."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.matmul import reference

gemv = dispatch(reference.gemv)
gemm = dispatch(reference.gemm)
w8a8_gemm = dispatch(reference.w8a8_gemm)
