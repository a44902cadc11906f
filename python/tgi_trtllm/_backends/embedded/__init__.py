"""The embedded engine: continuous batching over a paged KV cache, on CUDA or the CPU.

`scheduling` decides what each step computes and touches no tensor. `running` owns the device and
drives `models`, `sampling` and `speculation`, which are written against `kernels`.
"""

PAGE = 16
"""Tokens in one page of the KV cache: the unit of allocation and of prefix reuse."""
