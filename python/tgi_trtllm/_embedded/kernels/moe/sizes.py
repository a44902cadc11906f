"""The batch sizes from which another kernel takes over, as measured on Hopper GPUs."""

_TOKENS_PER_EXPERT = (0.25, 10, 24, 44)
"""On average. Up to the first, so few tokens share an expert that GEMVs beat grouping them. Past
each, the grouped GEMM takes its next tiling."""


def kernel_sizes(experts: int, top_k: int) -> list[int]:
    """In tokens. One token alone always takes the GEMVs."""
    return [max(int(load * experts / top_k), 1) + 1 for load in _TOKENS_PER_EXPERT]
