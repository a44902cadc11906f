"""Helpers for launching Triton kernels."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """With programmatic dependent launch (PDL), a kernel starts while the one before it still runs.

    Every program calls this before it writes anything, or reads what that kernel wrote. Earlier
    kernels' results are safe to read, since the next one is released only after the wait.
    A norm, the cache write and LoRA's shrink release it sooner, so what follows those may read only
    weights and the batch's layout before its wait.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
