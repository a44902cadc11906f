"""From logits to tokens, each row under its own request's options."""

WIDE_ROWS = 128
"""Rows of logits that are widened to float32 at a time, which bounds the memory for that."""
