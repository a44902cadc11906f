"""The user's options, resolved against the machine."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tgi_trtllm._embedded.kernels.dispatch import Gpu
from tgi_trtllm._embedded.kernels.operands import FP8
from tgi_trtllm._embedded.weights.detect import QUANTIZERS
from tgi_trtllm._errors import UserError
from tgi_trtllm._options import BackendOptions

_GIB = 2**30
_FP8_CAPABILITY = (8, 9)
_MAX_DRAFTS = 15
_GRAPH_SIZES = (
    *(1, 2, 4, 8, 16, 24),
    *range(32, 128, 16),
    *range(128, 256, 32),
    *range(256, 1024, 64),
    *range(1024, 2049, 128),
)
"""Above these, the GPU takes longer over a step than the host takes to launch it."""


@dataclass(frozen=True)
class EngineConfig:
    device: torch.device
    device_note: str
    """Which device, and why, for the log."""
    processors: int
    has_fp8: bool
    dtype: torch.dtype
    cache_dtype: torch.dtype

    quantize: str | None
    random_weights: bool
    trust_remote_code: bool

    slots: int
    """The most sequences that run at once."""
    max_batched_tokens: int
    max_input_tokens: int | None
    max_total_tokens: int | None
    cache_tokens: int | None
    memory_fraction: float
    prefix_caching: bool

    overlap: bool
    """Whether a step is queued before the last one's tokens have been read."""
    graph_sizes: tuple[int, ...]

    drafts: int
    draft_model: Path | None
    draft_schedule: tuple[bool, ...] = ()
    """Which steps may speculate, over and over. If empty, measured step times decide."""
    aux_layers: tuple[int, ...] = ()
    """The hidden states that a request can capture."""

    @cached_property
    def gpu(self) -> Gpu | None:
        """None runs the reference kernels."""
        return Gpu.of(self.device) if self.device.type == "cuda" else None


def resolve(options: BackendOptions, config: dict[str, Any]) -> EngineConfig:
    _refuse_unsupported(options)
    device, note = _device(options.device)
    on_gpu = device.type == "cuda"
    slots, max_batched_tokens, processors, has_fp8 = 32, 512, 1, False
    dtype = torch.float32
    if on_gpu:
        gpu = torch.cuda.get_device_properties(device)
        capability = (gpu.major, gpu.minor)
        processors, has_fp8 = gpu.multi_processor_count, capability >= _FP8_CAPABILITY
        slots, max_batched_tokens = (1024, 4096) if gpu.total_memory > 60 * _GIB else (256, 2048)
        saved_as_fp16 = (config.get("dtype") or config.get("torch_dtype")) == "float16"
        dtype = torch.float16 if saved_as_fp16 or gpu.major < 8 else torch.bfloat16
        if not has_fp8 and (options.quantize or options.kv_cache_dtype):
            raise UserError(
                f"FP8 needs a GPU of compute capability 8.9 or more (L4, L40S, H100 and later), "
                f"and the {gpu.name} has {gpu.major}.{gpu.minor}. Leave out --quantize and "
                "--kv-cache-dtype."
            )
    if options.dtype:
        dtype = getattr(torch, options.dtype)
    slots = options.max_batch_size or min(slots, options.max_batch_prefill_tokens or slots)
    max_batched_tokens = max(options.max_batch_prefill_tokens or max_batched_tokens, slots)
    graph_sizes = tuple(size for size in _GRAPH_SIZES if size <= max_batched_tokens)
    return EngineConfig(
        device=device,
        device_note=note,
        processors=processors,
        has_fp8=has_fp8,
        dtype=dtype,
        cache_dtype=FP8 if options.kv_cache_dtype else dtype,
        quantize=options.quantize,
        random_weights=options.random_weights,
        trust_remote_code=options.trust_remote_code,
        slots=slots,
        max_batched_tokens=max_batched_tokens,
        max_input_tokens=options.max_input_tokens,
        max_total_tokens=options.max_total_tokens,
        cache_tokens=options.max_batch_total_tokens,
        memory_fraction=options.cuda_memory_fraction or 1.0,
        prefix_caching=options.prefix_caching,
        overlap=on_gpu,
        graph_sizes=graph_sizes if on_gpu and options.cuda_graphs else (),
        drafts=options.speculate,
        draft_model=options.draft_model,
    )


def _refuse_unsupported(options: BackendOptions) -> None:
    if (options.num_shard or 1) > 1:
        raise UserError(
            f"The embedded engine runs on one GPU, and --num-shard is {options.num_shard}. Run one "
            "replica for each GPU, or use a TensorRT-LLM backend."
        )
    if options.quantize not in (None, *QUANTIZERS):
        raise UserError(
            f"The embedded engine has no --quantize {options.quantize}. Use "
            f"{', '.join(QUANTIZERS)}, or a TensorRT-LLM backend."
        )
    if options.kv_cache_dtype not in (None, "fp8"):
        raise UserError(
            f"The embedded engine has no --kv-cache-dtype {options.kv_cache_dtype}. Use fp8."
        )
    if not 0 <= options.speculate <= _MAX_DRAFTS:
        raise UserError(
            f"--speculate is {options.speculate}. Use 0 to {_MAX_DRAFTS}; 3 suits most."
        )
    if options.llmapi_options:
        raise UserError("--llmapi-options configures --backend llmapi, not the embedded engine.")


def _device(name: str | None) -> tuple[torch.device, str]:
    gpus = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name is None and not gpus):
        return torch.device("cpu"), f"the CPU, {'as asked' if name else 'as there is no CUDA GPU'}"
    kind, _, number = (name or "cuda").partition(":")
    if kind != "cuda" or not (number or "0").isdecimal():
        raise UserError(f"--device is {name!r}. Use cpu, cuda or cuda:N.")
    if (index := int(number or 0)) >= gpus:
        raise UserError(
            f"--device is {name}, but PyTorch sees {gpus} CUDA GPUs. Check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, give a container --gpus all, or use --device cpu."
        )
    reason = "as asked" if name else "the first GPU"
    return torch.device(
        "cuda", index
    ), f"cuda:{index} ({torch.cuda.get_device_name(index)}), {reason}"
