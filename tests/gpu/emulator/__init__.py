"""Runs the CUDA kernels on the CPU, as Triton's interpreter does for the others.

They are compiled as C++, with our own versions of the headers that hold their PTX. That checks
their indexing, arithmetic and barriers, but not the PTX itself.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tgi_trtllm._embedded.kernels.cuda.kernel import ROOT

FLAGS = "-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"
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


def launch(kernel, grid, arguments):
    """Takes the place of `Kernel.launch`."""
    run = _compile(kernel.source, Path(kernel.file).stem, kernel.constants.get("SPLITS", 1))
    run(*grid, ctypes.c_void_p(arguments))
