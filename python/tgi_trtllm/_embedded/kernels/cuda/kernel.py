"""A CUDA kernel that NVRTC compiles on first use, for the constants that it is given."""

import ctypes
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from tgi_trtllm._embedded.kernels.cuda import tensor_map, wgmma
from tgi_trtllm._embedded.kernels.cuda.tensor_map import TensorMap
from tgi_trtllm._embedded.kernels.dispatch import Gpu

ROOT = Path(__file__).parents[1]
"""Sources and includes are named from here."""

Constant = bool | int | float | str | torch.dtype
"""A string or a type is the name of an enumerator."""
Argument = Tensor | None | int | float | TensorMap
"""A tensor or None is a pointer."""

defer_launches: ContextVar[Callable[["Kernel"], None] | None] = ContextVar("defer", default=None)
"""If a thread has set it, it gets that thread's kernels, which are not launched."""


@dataclass(frozen=True)
class Kernel:
    """The function that a source file is named after. Each constant is a macro in it."""

    gpu: Gpu
    file: str
    constants: Mapping[str, Constant]
    threads: int
    shared_bytes: int
    """The source checks that this is enough."""
    wgmma_widths: tuple[int, ...] = ()

    @cached_property
    def source(self) -> str:
        constants = {**self.constants, "THREADS": self.threads, "SHARED_BYTES": self.shared_bytes}
        macros = (f"#define {name} {_literal(value)}\n" for name, value in constants.items())
        return f'{"".join(macros)}#include "{self.file}"\n'

    def __call__(self, grid: tuple[int, int], *arguments: Argument) -> None:
        from cuda.bindings import driver

        if deferring := defer_launches.get():
            return deferring(self)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        config.hStream = driver.CUstream(torch.cuda.current_stream(self.gpu.device).cuda_stream)
        if self.gpu.is_hopper:
            config.attrs, config.numAttrs = [_dependent_launch()], 1
        function, values = self.load(), list(map(c_value, arguments))
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        _check(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

    def load(self) -> Any:
        from cuda.bindings import driver

        # A thread that has only allocated from PyTorch's cache has no context yet.
        _check(driver.cuCtxSetCurrent(_context(self.gpu.device.index)))
        return self._function

    def compile(self) -> bytes:
        """A cubin. It is kept in Triton's cache, so that one setting places all kernels."""
        from cuda.bindings import nvrtc

        major, minor = self.gpu.capability
        target = f"-arch=sm_{major}{minor}" + "a" * self.gpu.has_wgmma
        headers = {**_sources(), "cuda/wgmma.cuh": wgmma.header(self.wgmma_widths)}
        inputs = self.source, headers, target, nvrtc.nvrtcVersion()
        files = get_cache_manager(sha256(repr(inputs).encode()).hexdigest())
        if saved := files.get_file("kernel.cubin"):
            return Path(saved).read_bytes()
        texts, names = ([one.encode() for one in part] for part in (headers.values(), headers))
        program = _check(
            nvrtc.nvrtcCreateProgram(self.source.encode(), b"kernel.cu", len(names), texts, names)
        )
        try:
            options = [target.encode(), b"-std=c++17", b"-default-device"]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status:
                log = bytes(_check(nvrtc.nvrtcGetProgramLogSize(program)))
                _check(nvrtc.nvrtcGetProgramLog(program, log))
                raise RuntimeError(f"NVRTC could not compile {self.source}{log.decode()}")
            cubin = bytes(_check(nvrtc.nvrtcGetCUBINSize(program)))
            _check(nvrtc.nvrtcGetCUBIN(program, cubin))
        finally:
            nvrtc.nvrtcDestroyProgram(program)
        files.put(cubin, "kernel.cubin")
        return cubin

    @cached_property
    def _function(self) -> Any:
        from cuda.bindings import driver

        module = _check(driver.cuModuleLoadData(self.compile()))
        function = _check(driver.cuModuleGetFunction(module, Path(self.file).stem.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _check(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
        return function


def _literal(value: Constant) -> str:
    return f"{value!r}f" if isinstance(value, float) else str(value).lower().removeprefix("torch.")


def c_value(argument: Argument) -> Any:
    if isinstance(argument, TensorMap):
        return tensor_map.encode(argument)
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


@cache
def _sources() -> dict[str, str]:
    files = sorted([*ROOT.rglob("*.cu"), *ROOT.rglob("*.cuh")])
    return {file.relative_to(ROOT).as_posix(): file.read_text() for file in files}


@cache
def _context(device: int) -> Any:
    from cuda.bindings import driver

    return _check(driver.cuDevicePrimaryCtxRetain(_check(driver.cuDeviceGet(device))))


@cache
def _dependent_launch() -> Any:
    from cuda.bindings import driver

    attribute = driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _check(returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status:
        raise RuntimeError(f"CUDA failed with {status!r}")
    return results[0] if results else None
