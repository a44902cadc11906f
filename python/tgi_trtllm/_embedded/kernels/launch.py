"""What a kernel launch depends on in the GPU, and how kernels overlap."""

from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_LARGE_SHARED_MEMORY = 160 * 1024


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    is_hopper: bool
    """Compute capability 9.0 or later."""
    large_shared_memory: bool
    """Whether a program can have the shared memory of a data-centre GPU."""

    @staticmethod
    def of(device: torch.device) -> "Gpu":
        properties = torch.cuda.get_device_properties(device)
        large_shared_memory = properties.shared_memory_per_block_optin >= _LARGE_SHARED_MEMORY
        return Gpu(device, properties.major >= 9, large_shared_memory)

    @cached_property
    def pdl(self) -> dict[str, bool]:
        """Launch arguments for a kernel that calls `wait_for_inputs`."""
        return {"PDL": True, "launch_pdl": True} if self.is_hopper else {"PDL": False}


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """A chained kernel starts while the one before it still runs, which hides the launch.

    Every program calls this before it writes anything, or reads what that kernel wrote. Earlier
    kernels' results are safe to read, since the next one is released only after the wait.
    """
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
