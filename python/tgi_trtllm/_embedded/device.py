"""Chooses the device, and the number types that suit it."""

from dataclasses import dataclass
from typing import Any

import torch

from tgi_trtllm._embedded.kernels.dispatch import FP8_CAPABILITY
from tgi_trtllm._embedded.kernels.operands import FP8
from tgi_trtllm._embedded.weights.detect import QUANTIZERS
from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import driver_fault
from tgi_trtllm._options import BackendOptions

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")
"""Their activations pass 65,504, though quantizers often save them as float16."""


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    note: str
    """Which device, and why, for the log."""
    dtype: torch.dtype
    cache_dtype: torch.dtype
    processors: int = 1
    has_fp8: bool = False
    memory_bytes: int = 0
    """A GPU's."""


def choose_hardware(options: BackendOptions, saved: dict[str, Any]) -> Hardware:
    """Takes the content of `config.json`."""
    if options.quantize not in (None, *QUANTIZERS):
        raise UserError(
            f"The embedded engine has no --quantize {options.quantize}. Use "
            f"{' or '.join(QUANTIZERS)}, or a TensorRT-LLM backend. A checkpoint that is already "
            "quantized needs no flag."
        )
    if options.kv_cache_dtype not in (None, "fp8"):
        raise UserError(
            f"The embedded engine has no --kv-cache-dtype {options.kv_cache_dtype}. Use fp8."
        )
    device, note = _device(options.device)

    def dtypes(default: str) -> tuple[torch.dtype, torch.dtype]:
        dtype = getattr(torch, options.dtype or default)
        return dtype, FP8 if options.kv_cache_dtype else dtype

    if device.type == "cpu":
        return Hardware(device, note, *dtypes("float32"))
    gpu = torch.cuda.get_device_properties(device)
    has_fp8 = (gpu.major, gpu.minor) >= FP8_CAPABILITY
    rounds = options.quantize and QUANTIZERS[options.quantize].rounds_activations
    if not has_fp8 and (rounds or options.kv_cache_dtype):
        raise UserError(
            f"FP8 needs a GPU of compute capability 8.9 or more (L4, L40S, H100 and later), "
            f"and the {gpu.name} has {gpu.major}.{gpu.minor}. Leave out --kv-cache-dtype, and "
            "use --quantize fp8-weight-only."
        )
    types = dtypes(_gpu_dtype(saved, has_bfloat16=gpu.major >= 8))
    return Hardware(device, note, *types, gpu.multi_processor_count, has_fp8, gpu.total_memory)


def _gpu_dtype(saved: dict[str, Any], *, has_bfloat16: bool) -> str:
    if saved.get("model_type") in _OVERFLOW_FLOAT16:
        return "bfloat16" if has_bfloat16 else "float32"
    is_float16 = (saved.get("dtype") or saved.get("torch_dtype")) == "float16"
    return "bfloat16" if has_bfloat16 and not is_float16 else "float16"


def follower_devices(first: torch.device, ranks: int) -> tuple[torch.device, ...]:
    """The GPUs after the first rank's."""
    if first.type == "cpu":
        return (first,) * (ranks - 1)
    if ranks > (gpus := torch.cuda.device_count() - first.index):
        raise UserError(
            f"--num-shard is {ranks}, but PyTorch sees {gpus} GPU{'s' * (gpus > 1)}, counting from "
            f"{first}. Use at most {gpus}, or check CUDA_VISIBLE_DEVICES and a container's --gpus."
        )
    return tuple(torch.device("cuda", first.index + rank) for rank in range(1, ranks))


def _device(name: str | None) -> tuple[torch.device, str]:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name is None and not gpus):
        reason = "asked" if name else driver_fault() or "there is no CUDA GPU"
        return torch.device("cpu"), f"the CPU, as {reason}"
    kind, _, number = (name or "cuda").partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise UserError(f"--device is {name!r}. Use cpu, cuda or cuda:N.")
    if (index := int(number or 0)) >= gpus:
        fault = driver_fault() or f"PyTorch sees {gpus} CUDA GPUs"
        raise UserError(
            f"--device is {name}, but {fault}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, give a "
            "container --gpus all, or use --device cpu."
        )
    reason = "as asked" if name else "the first GPU"
    note = f"cuda:{index} ({torch.cuda.get_device_name(index)}), {reason}"
    return torch.device("cuda", index), note
