"""Matmuls with dense, FP8 and block-scaled weights. A large dense one is PyTorch's own."""

from tgi_trtllm._embedded.kernels.dispatch import dispatch
from tgi_trtllm._embedded.kernels.matmul import reference

gemv = dispatch(reference.gemv)
block_scaled_gemm = dispatch(reference.block_scaled_gemm)
w8a8_gemm = dispatch(reference.w8a8_gemm)
