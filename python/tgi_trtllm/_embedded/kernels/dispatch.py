"""Chooses between an operation's PyTorch reference and its Triton kernel."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from typing import Concatenate, ParamSpec, TypeVar

import torch

FP8_CAPABILITY = (8, 9)
_LARGE_SHARED_MEMORY = 160 * 1024

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Gpu:
    """What a kernel's launch depends on."""

    device: torch.device
    is_hopper: bool
    """Compute capability 9.0 or later."""
    large_shared_memory: bool
    """Whether a program can have the shared memory of a data-centre GPU."""
    has_fp8: bool = True
    """Without it, FP8 weights are decoded from their bits."""
    capability: tuple[int, int] = (0, 0)
    processors: int = 1
    has_nvrtc: bool = False
    """Whether the kernels in CUDA C++ can be compiled for it."""
    has_wgmma: bool = False
    """Whether those may use Hopper's warpgroup MMA, which later GPUs do not have."""

    @staticmethod
    def of(device: torch.device) -> "Gpu":
        properties = torch.cuda.get_device_properties(device)
        large_shared_memory = properties.shared_memory_per_block_optin >= _LARGE_SHARED_MEMORY
        capability = properties.major, properties.minor
        has_nvrtc = capability >= (8, 0) and _nvrtc_compiles_for(capability)
        return Gpu(
            device,
            is_hopper=capability >= (9, 0),
            large_shared_memory=large_shared_memory,
            has_fp8=capability >= FP8_CAPABILITY,
            capability=capability,
            processors=properties.multi_processor_count,
            has_nvrtc=has_nvrtc,
            has_wgmma=has_nvrtc and capability == (9, 0),
        )

    @cached_property
    def pdl(self) -> dict[str, bool]:
        """Launch arguments for a kernel that calls `wait_for_inputs`."""
        return {"PDL": True, "launch_pdl": True} if self.is_hopper else {"PDL": False}


def _nvrtc_compiles_for(capability: tuple[int, int]) -> bool:
    """PyTorch brings NVRTC, and from 2.10 its bindings. The driver may not load what another CUDA's
    NVRTC makes."""
    try:
        from cuda.bindings import nvrtc

        _, major, _ = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError):
        return False
    _, program = nvrtc.nvrtcCreateProgram(b"__global__ void empty() {}", b"empty.cu", 0, [], [])
    (failed,) = nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_%d%d" % capability])
    nvrtc.nvrtcDestroyProgram(program)
    return not failed and (torch.version.cuda or "").startswith(f"{major}.")


def dispatch(
    reference: Callable[_Parameters, _Result],
) -> Callable[Concatenate[Gpu | None, _Parameters], _Result]:
    """Adds a first argument: None runs `reference`, and a `Gpu` goes to its namesake in `triton.py`
    beside it. That module is imported on first use, since a CPU may have no Triton."""

    @cache
    def kernel() -> Callable[Concatenate[Gpu, _Parameters], _Result]:
        module = import_module(reference.__module__.removesuffix("reference") + "triton")
        return getattr(module, reference.__name__)  # type: ignore[no-any-return]

    def run(gpu: Gpu | None, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return reference(*args, **kwargs) if gpu is None else kernel()(gpu, *args, **kwargs)

    return run
