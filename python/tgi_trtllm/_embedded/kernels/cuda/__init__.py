"""Compiles and launches the kernels that are written in CUDA C++, and holds their shared headers.

These are the few that need what Triton does not expose: which thread holds which operand of a
tensor-core instruction, and warps with different roles. Each has a Triton kernel to fall back on.
"""
