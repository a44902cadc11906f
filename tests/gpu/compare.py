import os

import pytest

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
needs_kernels = [] if INTERPRETED else pytest.mark.gpu


def sizes(small, large):
    """The interpreter is too slow for the large cases."""
    return small if INTERPRETED else small + large


def assert_near(actual, expected, tolerance):
    """Row by row, so that one wrong row cannot hide among many."""
    assert actual.shape == expected.shape
    actual, expected = actual.double().flatten(1), expected.double().flatten(1)
    worst = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    assert worst < tolerance, f"a row is off by {worst:.2%}"
