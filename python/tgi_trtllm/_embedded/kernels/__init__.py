"""The operations that models are made of.

`reference.Kernels` defines each in plain PyTorch, which is the CPU path and the tests' reference.
`cuda.CudaKernels` overrides them with Triton.
"""
