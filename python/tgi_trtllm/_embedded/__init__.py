"""The embedded engine: continuous batching over a paged KV cache, on CUDA or the CPU.

Imports run one way, along two chains:

    engine -> scheduling -> cache
    engine -> worker -> models -> layers -> weights -> kernels
"""
