"""How both TensorRT-LLM backends divide a long answer."""

SEGMENT_TOKENS = 2048
"""The library reserves cache for a whole answer, so a long one is asked for in segments. This is
longer than most answers, and short enough that a request with no limit holds little cache."""
