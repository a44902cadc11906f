"""Matmuls with dense and FP8 weights."""
