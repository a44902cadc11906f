"""The operations that models are made of, each in a folder of its own.

`reference.py` defines an operation in plain PyTorch, which is the CPU path and the tests' oracle.
`triton.py` has functions of the same names for the GPU, and `dispatch` chooses between them. Some
of those pass the common cases on to a kernel in CUDA C++.
"""
