"""The user's options, resolved against the machine.

The command reads `SUPPORTED_FLAGS` before it downloads anything, so PyTorch is imported only later.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._options import LORA_FLAGS, BackendOptions
from tgi_trtllm._options.backend import DEFAULT_LORA_RANK
from tgi_trtllm._options.flag import json_object

if TYPE_CHECKING:
    import torch

    from tgi_trtllm._embedded.kernels.dispatch import Gpu

SUPPORTED_FLAGS = (
    "cuda_graphs",
    "cuda_memory_fraction",
    "device",
    "draft_model_id",
    "dtype",
    "host_cache_gib",
    "kv_cache_dtype",
    "language_model_only",
    "max_batch_prefill_tokens",
    "max_batch_size",
    "max_batch_total_tokens",
    "max_input_tokens",
    "max_total_tokens",
    "mm_processor_kwargs",
    "num_shard",
    "prefix_caching",
    "quantize",
    "random_weights",
    "speculate",
    "trust_remote_code",
    *LORA_FLAGS,
)

_LARGE_GPU_BYTES = 60 * 2**30
_MAX_DRAFTS = 15
_GRAPH_SIZES = (
    *(1, 2, 4, 8, 16, 24),
    *range(32, 128, 16),
    *range(128, 256, 32),
    *range(256, 1024, 64),
    *range(1024, 2049, 128),
)
"""Above these, the GPU takes about as long over a step as the host takes to launch it."""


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
    max_batch_size: int | None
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
    host_cache_bytes: int = 0
    language_model_only: bool = False
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    max_loras: int = 0
    """Adapters on the device at once. 0 serves none."""
    max_lora_rank: int = 0
    lora_targets: tuple[str, ...] = ()
    draft_schedule: tuple[bool, ...] = ()
    """Which steps may speculate, over and over. If empty, measured step times decide."""
    aux_layers: tuple[int, ...] = ()
    """The hidden states that a request can capture."""
    follower_devices: tuple[torch.device, ...] = ()
    """Those of ranks 1 and up."""

    @property
    def ranks(self) -> int:
        return 1 + len(self.follower_devices)

    @cached_property
    def gpu(self) -> Gpu | None:
        """None runs the reference kernels."""
        from tgi_trtllm._embedded.kernels.dispatch import Gpu

        return Gpu.of(self.device) if self.device.type == "cuda" else None


def resolve(options: BackendOptions, config: dict[str, Any]) -> EngineConfig:
    from tgi_trtllm._embedded.device import choose_hardware, follower_devices

    _refuse_unsupported(options)
    hardware = choose_hardware(options, config)
    on_gpu = hardware.device.type == "cuda"
    slots, max_batched_tokens = (256, 2048) if on_gpu else (32, 512)
    if hardware.memory_bytes > _LARGE_GPU_BYTES:
        slots, max_batched_tokens = 1024, 4096
    slots = options.max_batch_size or min(slots, options.max_batch_prefill_tokens or slots)
    max_batched_tokens = max(options.max_batch_prefill_tokens or max_batched_tokens, slots)
    graph_sizes = tuple(size for size in _GRAPH_SIZES if size <= max_batched_tokens)
    return EngineConfig(
        device=hardware.device,
        device_note=hardware.note,
        processors=hardware.processors,
        has_fp8=hardware.has_fp8,
        dtype=hardware.dtype,
        cache_dtype=hardware.cache_dtype,
        quantize=options.quantize,
        random_weights=options.random_weights,
        trust_remote_code=options.trust_remote_code,
        slots=slots,
        max_batched_tokens=max_batched_tokens,
        max_batch_size=options.max_batch_size,
        max_input_tokens=options.max_input_tokens,
        max_total_tokens=options.max_total_tokens,
        cache_tokens=options.max_batch_total_tokens,
        memory_fraction=options.cuda_memory_fraction or 1.0,
        prefix_caching=options.prefix_caching,
        overlap=on_gpu,
        graph_sizes=graph_sizes if on_gpu and options.cuda_graphs else (),
        drafts=options.speculate,
        draft_model=options.draft_model,
        host_cache_bytes=int(options.host_cache_gib * 2**30),
        language_model_only=options.language_model_only,
        processor_kwargs=json_object("--mm-processor-kwargs", options.mm_processor_kwargs),
        max_loras=options.max_loras if options.enable_lora else 0,
        max_lora_rank=options.max_lora_rank or DEFAULT_LORA_RANK,
        lora_targets=options.lora_targets,
        follower_devices=follower_devices(hardware.device, options.num_shard or 1),
    )


def _refuse_unsupported(options: BackendOptions) -> None:
    if not 0 <= options.speculate <= _MAX_DRAFTS:
        raise UserError(
            f"--speculate is {options.speculate}. Use 0 to {_MAX_DRAFTS}; 3 suits most."
        )
