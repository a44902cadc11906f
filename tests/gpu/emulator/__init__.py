"""Runs the CUDA kernels on the CPU, as Triton's interpreter does for the others.

They are compiled as C++, with our own versions of the headers that hold their PTX. That checks
their indexing, arithmetic and barriers, but not the PTX itself.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

from tgi_trtllm._embedded.kernels.cuda.kernel import ROOT, c_value
from tgi_trtllm._embedded.kernels.cuda.tensor_map import TensorMap

FLAGS = (
    "-std=c++20",
    "-O1",
    "-w",
    "-Wno-psabi",
    "-shared",
    "-fPIC",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
)
# Otherwise all kernels would share the first one's inline variables.
FLAGS += ("-fvisibility=hidden",)


@cache
def _compile(source, function, cluster):
    source += f"""
        extern "C" [[gnu::visibility("default")]]
        void launch(int width, int height, void** values) {{
            run_grid({function}, width, height, {cluster}, values);
        }}"""
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        paths = f"-I{Path(__file__).parent}", f"-I{ROOT}", f"-o{library.name}"
        subprocess.run(["c++", *FLAGS, *paths, "-xc++", "-"], input=source, text=True, check=True)
        return ctypes.CDLL(library.name).launch


def launch(kernel, grid, *arguments):
    """Takes the place of `Kernel.__call__`."""
    cluster = kernel.constants.get("SPLITS") or kernel.constants.get("CLUSTER", 1)
    values = [_plain(one) if isinstance(one, TensorMap) else c_value(one) for one in arguments]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    _compile(kernel.source, Path(kernel.file).stem, cluster)(*grid, pointers)


def _plain(map):
    assert not any(size % 16 for size in (map.address, *map.strides)) and max(map.box) <= 256
    # As the kernels' `Type` numbers them.
    dtype = {torch.float16: 1, torch.bfloat16: 2, torch.uint8: 4}[map.dtype]
    return (ctypes.c_uint64 * 16)(map.address, *map.sizes, *map.strides, *map.box, dtype)
