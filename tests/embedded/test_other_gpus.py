"""Triton compiles for a GPU that is not here. `make check-gpus` takes every shape and card."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("capability", "shape"),
    [
        ("8.0", "llama-8b-nvfp4"),
        ("8.6", "qwen3.5-35b-a3b-fp8"),
        ("8.9", "gpt-oss-20b"),
        ("12.0", "llama-8b-awq"),
    ],
)
def test_kernels_compile_and_fit(capability, shape):
    pytest.importorskip("triton")
    result = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compile_for", "--shapes", shape, capability],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.stdout == f"{capability} {shape} fits\n", result.stderr
