"""Sizes the KV cache from the memory that is left, and allocates it."""

from collections.abc import Sequence

import torch

from tgi_trtllm._embedded.cache.specs import PAGE_SIZE
from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.kernels.operands import MAX_UNROUNDED_TOKENS, Attention
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.scheduling.scheduler import Capacity
from tgi_trtllm._embedded.worker.drafters.base import MAX_SPECULATIVE_TOKENS
from tgi_trtllm._embedded.worker.sampler import UPCAST_ROWS
from tgi_trtllm._errors import UserError

_GIB = 2**30
_CPU_CACHE_BYTES = 2 * _GIB
"""The system commits it only as it is used."""
_GPU_SLACK_BYTES = _GIB
"""For graphs, cuBLAS's workspaces, kernels loaded later, and the allocator's rounding."""
_WIDE_COPIES = 10
"""float32 copies of a slice of logits that sorting it for typical-p has alive at once."""


def plan_capacity(
    model: CausalModel, layers: Sequence[Attention], settings: EngineConfig
) -> Capacity:
    options = settings.options
    wanted_length = options.max_total_tokens or model.max_positions
    if wanted_length > model.max_positions:
        raise UserError(
            f"--max-total-tokens is {wanted_length}, but the model has only {model.max_positions} "
            "positions. Lower it, or leave it out."
        )
    # The 8 bytes are the token's id, which the device keeps beside its keys and values.
    token_bytes = 8 + settings.cache_dtype.itemsize * sum(
        2 * layer.kv_heads * layer.head_dim for layer in layers
    )
    tokens = options.max_batch_total_tokens
    if settings.device.type == "cuda":
        affordable = _free_bytes(model, settings, wanted_length) // token_bytes
        if affordable < max(tokens or 0, 2 * PAGE_SIZE):
            raise UserError(
                f"After the weights, the GPU has room to cache {max(affordable, 0)} tokens"
                + (f", not the {tokens} of --max-batch-total-tokens" if tokens else "")
                + ". Free its memory, raise --cuda-memory-fraction, lower --max-batch-size or "
                "--max-batch-prefill-tokens, or use --quantize fp8."
            )
    else:
        affordable = max(_CPU_CACHE_BYTES // token_bytes, options.max_total_tokens or 0)
    pages = -(-(tokens or min(affordable, settings.slots * wanted_length)) // PAGE_SIZE)
    if (options.max_total_tokens or 0) > pages * PAGE_SIZE:
        raise UserError(
            f"--max-total-tokens is {wanted_length}, but the KV cache holds {pages * PAGE_SIZE} "
            f"tokens. "
            "Lower it, or enlarge the cache with --max-batch-total-tokens, "
            "--cuda-memory-fraction or --kv-cache-dtype fp8."
        )
    max_speculative_tokens, min_prompt_rows = MAX_SPECULATIVE_TOKENS, 0
    if model.has_fp8_weights:
        # Rounding activations to FP8 changes answers, so neither drafts nor a prompt's cached
        # length may decide it: steps with drafts never round, and steps with prompts always do.
        max_speculative_tokens, min_prompt_rows = MAX_UNROUNDED_TOKENS, MAX_UNROUNDED_TOKENS + 1
    return Capacity(
        slots=settings.slots,
        max_batched_tokens=settings.max_batched_tokens,
        pages=pages,
        max_length=min(wanted_length, pages * PAGE_SIZE),
        max_speculative_tokens=min(max_speculative_tokens, settings.max_batched_tokens),
        min_prompt_rows=min_prompt_rows,
    )


def _free_bytes(model: CausalModel, settings: EngineConfig, max_length: int) -> int:
    """What the cache may take, after setting aside what the largest step needs."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(settings.device)
    allowed = int(total * settings.memory_fraction) - torch.cuda.memory_reserved(settings.device)
    logit_rows = min(settings.max_batched_tokens, settings.slots * (1 + settings.drafts))
    step = (
        # Graphs keep a step's memory for themselves, and each its result besides.
        (settings.max_batched_tokens + 2 * max(settings.graph_sizes, default=0)) * model.row_bytes
        + logit_rows * model.vocab_size * settings.dtype.itemsize
        + UPCAST_ROWS * max(model.vocab_size, max_length) * 4 * _WIDE_COPIES
        + settings.slots * max_length // PAGE_SIZE * 4
    )
    return min(free - _GPU_SLACK_BYTES, allowed) - step - _GPU_SLACK_BYTES


def allocate(layers: Sequence[Attention], capacity: Capacity, settings: EngineConfig) -> None:
    for layer in layers:
        shape = (2, layer.kv_heads, (capacity.pages + 1) * PAGE_SIZE, layer.head_dim)
        layer.cache = torch.empty(shape, dtype=settings.cache_dtype, device=settings.device)
