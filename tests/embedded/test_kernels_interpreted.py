"""Without a GPU, Triton's interpreter still checks the kernels' logic at small sizes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_kernels_match_their_references():
    pytest.importorskip("triton")
    files = sorted(Path(__file__).parents[1].glob("gpu/test_*_kernels.py"))
    # The interpreter is chosen when Triton is imported, so it needs a process of its own.
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout
