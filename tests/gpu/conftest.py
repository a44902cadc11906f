"""These tests need a GPU, except under Triton's interpreter, which runs the kernels on the CPU."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import pytest


class Bench(NamedTuple):
    gpu: Any
    device: Any
    dtype: Any

    def random(self, *shape, scale=1.0):
        import torch

        return (torch.randn(shape, device=self.device) * scale).to(self.dtype)


@pytest.fixture
def bench():
    """Seeded for each test, so that its inputs do not depend on the tests before it."""
    import torch

    from tgi_trtllm._embedded.kernels.dispatch import Gpu

    torch.manual_seed(0)
    if os.environ.get("TRITON_INTERPRET") == "1":
        _mend_interpreter_fp8()
        # The interpreter has no bfloat16 arithmetic.
        gpu, dtype = (
            Gpu(torch.device("cpu"), is_hopper=False, large_shared_memory=True),
            torch.float16,
        )
    else:
        gpu, dtype = Gpu.of(torch.device("cuda", 0)), torch.bfloat16
    return Bench(gpu, gpu.device, dtype)


@pytest.fixture
def cuda_bench(bench, monkeypatch):
    """Also has the CUDA kernels under the interpreter, on a GPU with two multiprocessors."""
    from tests.gpu import emulator
    from tgi_trtllm._embedded.kernels.cuda.kernel import Kernel

    if bench.device.type == "cuda":
        return bench
    monkeypatch.setattr(Kernel, "__call__", emulator.launch)
    return bench._replace(gpu=replace(bench.gpu, has_nvrtc=True, has_wgmma=True, processors=2))


@pytest.fixture(params=["consumer", "no NVRTC"])
def other_bench(bench, request):
    """Forces the paths that other machines take."""
    gpu = replace(bench.gpu, has_wgmma=False)
    if request.param == "consumer":
        gpu = replace(gpu, is_hopper=False, large_shared_memory=False, has_fp8=False)
    return bench._replace(gpu=replace(gpu, has_nvrtc=gpu.has_nvrtc and request.param == "consumer"))


def _mend_interpreter_fp8():
    """Its own conversion loses the carry when rounding reaches the next power of two."""
    import numpy as np
    import torch
    from triton.runtime import interpreter

    types = {"fp32": torch.float32, "fp16": torch.float16, "fp8e4nv": torch.float8_e4m3fn}

    def convert(data, source, target, rounding):
        values = torch.frombuffer(bytearray(data.tobytes()), dtype=types[source.name])
        converted = values.to(types[target.name]).view(torch.uint8).numpy()
        return converted.view(np.dtype(f"uint{target.primitive_bitwidth}")).reshape(data.shape)

    interpreter._convert_float = convert
