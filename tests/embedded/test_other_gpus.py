"""Triton compiles for a GPU that is not here. `make check-gpus` takes every shape and card."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tgi_trtllm._embedded.kernels.attention.params import AttentionParams
from tgi_trtllm._embedded.kernels.batch import LayerCache
from tgi_trtllm._embedded.kernels.dispatch import Gpu


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("capability", "shape"),
    [
        ("8.0", "llama-8b-nvfp4"),
        ("8.6", "qwen3.5-35b-a3b-fp8"),
        ("8.9", "gpt-oss-20b"),
        ("12.0", "llama-8b-awq"),
        pytest.param("8.6", "other-kernels", marks=pytest.mark.slow),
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


@pytest.mark.parametrize(
    ("major", "cuda", "expected"),
    [(9, torch.version.cuda, True), (9, "11.8", False), (99, torch.version.cuda, False)],
)
def test_cuda_kernels_need_pytorchs_own_nvrtc_to_know_the_card(monkeypatch, major, cuda, expected):
    pytest.importorskip("cuda.bindings")
    card = SimpleNamespace(
        major=major, minor=0, shared_memory_per_block_optin=2**18, multi_processor_count=132
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert Gpu.of(torch.device("cuda", 0)).has_nvrtc == expected


def test_many_decode_tiles_beside_a_long_context_fit_a_grid(monkeypatch):
    cuda = pytest.importorskip("tgi_trtllm._embedded.kernels.attention.cuda")
    grids, layer, tiles = [], AttentionParams(0, 32, 4, 128, scale=1.0), 2113
    monkeypatch.setattr(cuda.Kernel, "__call__", lambda kernel, grid, *_: grids.append(grid))
    x = torch.empty(tiles, 2, 2, dtype=torch.bfloat16, device="meta")
    batch = SimpleNamespace(
        layer_cache=lambda layer: LayerCache(x, x, x),
        decode_tiled_tokens=2 * tiles,
        kv_splits=32,
        **dict.fromkeys(("decode_tiles", "slots", "positions", "split_size"), x),
    )
    cuda.decode_attention(Gpu(x.device, True, True), x, layer, batch, x)
    assert grids == [(4, tiles * 31)]  # CUDA allows a height of 65,535.
