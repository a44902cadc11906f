"""What a layer keeps between steps."""

PAGE_SIZE = 16
"""Tokens in one page of the KV cache: the unit of allocation and of prefix reuse."""
