"""Sizes the KV cache from the memory that the weights and the largest step leave."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import torch

from tgi_trtllm._contract import Sampling
from tgi_trtllm._embedded.cache.groups import group_for, longest_sequence
from tgi_trtllm._embedded.cache.specs import PAGE_SIZE, CacheLayout, pages_for
from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.models.decoder import Decoder
from tgi_trtllm._embedded.models.registry import is_native
from tgi_trtllm._embedded.models.vision.load import TOWERS
from tgi_trtllm._embedded.parallel import Parallel
from tgi_trtllm._embedded.step import Capacity, PrefillChunk, SlotSetup, StepInput
from tgi_trtllm._embedded.weights.detect import read_quantization
from tgi_trtllm._embedded.worker.adapters import AdapterStore
from tgi_trtllm._embedded.worker.batch import BatchPacker
from tgi_trtllm._embedded.worker.graphs import early_stop_sizes
from tgi_trtllm._embedded.worker.host_cache import STAGING_BYTES
from tgi_trtllm._embedded.worker.images import ImageEncoder
from tgi_trtllm._embedded.worker.precompile import precompile
from tgi_trtllm._embedded.worker.sampler import UPCAST_ROWS
from tgi_trtllm._embedded.worker.state import DeviceState
from tgi_trtllm._embedded.worker.transfer import upload
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.weights import weight_files

_log = logging.getLogger(__name__)

_GIB = 2**30
_CPU_CACHE_BYTES = 2 * _GIB
"""The system commits it only as it is used."""
_GPU_SLACK_BYTES = _GIB
"""For graphs, cuBLAS's workspaces, kernels loaded later, and the allocator's rounding."""
_UPCAST_COPIES = 10
"""float32 copies of a slice of logits that sorting it for typical-p has alive at once."""
_PROFILED_TOKENS = 4096
"""With fewer, what does not grow with the batch, such as a widened weight, counts many times."""
_ACTIVATION_MARGIN = 1.5
"""Other batch sizes take other kernels, and fragment the allocator's memory."""
_LEAST_STATES_WANTED = 16
_TOKENS_PER_SNAPSHOT = 16_384
"""Cached pages need a snapshot to be reused, so a large cache gets more, even with few slots."""
_LEAST_TOKENS_PER_SLOT = 1024
"""With less of the cache for each, further slots would stay empty."""


class CacheSize(NamedTuple):
    pages: int
    max_length: int
    """The longest sequence that the pages allow."""
    states: int
    """Entries for recurrent states."""


def size_cache(
    folder: Path,
    model: CausalModel,
    layout: CacheLayout,
    aux_layers: Sequence[int],
    config: EngineConfig,
    parallel: Parallel,
    adapters: AdapterStore | None,
    images: ImageEncoder | None = None,
) -> CacheSize:
    length = config.max_total_tokens or model.max_positions
    if length > model.max_positions:
        raise UserError(
            f"--max-total-tokens is {length}, but the model has only {model.max_positions} "
            "positions. Lower it, or leave it out."
        )
    # An image that cannot be cut needs all its pages at once, beside those of the window.
    image = images.support.bidirectional_tokens if images else 0
    groups = [group_for(window and window + image, config.drafts) for window in layout.windows]
    token_bytes = len(groups) * layout.token_values * config.cache_dtype.itemsize
    # All ranks have the same pages, so the one with the largest share decides how many.
    token_bytes = parallel.most(token_bytes)
    asked, state_bytes = config.cache_tokens, parallel.most(_state_bytes(layout, config))

    if on_gpu := config.device.type == "cuda":
        activations = _profile(model, layout, aux_layers, config, parallel, adapters, images)
        kept_images, tower_run = images.profile() if images else (0, 0)
        spare = free = parallel.least(spare_bytes(config))
        # Some buffers grow with the longest sequence, which even the whole of that memory limits.
        reach = longest_sequence(groups, pages_for(spare // token_bytes) * len(groups), length)
        tables = config.slots * (reach + len(layout.tables) * pages_for(reach)) * 4
        graph_sets = (1 + len(adapters.reaches if adapters else ())) * (2 if images else 1)
        spare -= tables + _step_bytes(model, aux_layers, config, reach, activations, graph_sets)
        # The tower has finished before a step outside the graphs needs its memory.
        spare -= kept_images + max(tower_run - config.max_batched_tokens * activations, 0)
        spare -= max(STAGING_BYTES, state_bytes) if config.host_cache_bytes else 0
        spare = parallel.least(spare)
        states = _gpu_states(spare, state_bytes, token_bytes, length, config) if state_bytes else 0
        spare -= (states + 1) * state_bytes
        if (affordable := spare // token_bytes) < max(asked or 0, 2 * PAGE_SIZE):
            used = torch.cuda.memory_reserved(config.device)
            raise UserError(
                f"The weights take {used / _GIB:.1f} GiB of the GPU, and a step needs "
                f"{(free - spare + _GPU_SLACK_BYTES) / _GIB:.1f} of the "
                f"{(free + _GPU_SLACK_BYTES) / _GIB:.1f} that are left. That leaves room to cache "
                f"{max(affordable, 0)} tokens"
                + (f", not the {asked} of --max-batch-total-tokens" if asked else "")
                + ". Free the GPU's memory, raise --cuda-memory-fraction, lower --max-batch-size "
                f"or --max-batch-prefill-tokens, or use {_smaller(folder, config)}."
            )
    else:
        budget = _CPU_CACHE_BYTES // parallel.size
        states = _useful_states(budget // state_bytes, config) if state_bytes else 0
        affordable = max(budget // token_bytes, config.max_total_tokens or 0)
    pages_each = pages_for(asked or min(affordable, config.slots * length))
    pages_each = min(pages_each, parallel.least(layout.max_pages) // len(groups))
    longest = longest_sequence(groups, pages_each * len(groups), length)
    if longest < (config.max_total_tokens or 0):
        raise UserError(
            f"--max-total-tokens is {length}, but the KV cache holds {longest} tokens. Lower it, "
            "or enlarge the cache with --max-batch-total-tokens, --cuda-memory-fraction or "
            "--kv-cache-dtype fp8."
        )
    if states:
        _log.info("%d recurrent states take %.2f GiB", states, states * state_bytes / _GIB)
        if states <= (config.max_batch_size or 0):
            _log.warning(
                "--max-batch-size is %d, but there are recurrent states for only %d sequences%s",
                config.max_batch_size,
                states - 1,
                ". A lower --max-batch-total-tokens leaves them more memory" * on_gpu,
            )
    return CacheSize(pages_each * len(groups), longest, states)


def _gpu_states(
    spare: int, state_bytes: int, token_bytes: int, length: int, config: EngineConfig
) -> int:
    """How many recurrent states to take from the memory that they share with the pages. Half of it,
    unless a flag says what is needed."""
    spare -= state_bytes  # Padding has one too.
    if config.cache_tokens:
        tokens = config.cache_tokens
        room = spare - tokens * token_bytes
    else:
        tokens = min(spare // token_bytes, config.slots * length)
        # Short sequences cannot fill the pages' half.
        slots = spare // (state_bytes + length * token_bytes)
        if config.max_batch_size:
            most = spare // (state_bytes + _LEAST_TOKENS_PER_SLOT * token_bytes)
            slots = max(slots, min(config.max_batch_size + 1, most))
        room = max(spare // 2, slots * state_bytes)
        room = min(room, spare - (config.max_total_tokens or 0) * token_bytes)
    return _useful_states(room // state_bytes, config, tokens // _TOKENS_PER_SNAPSHOT)


def _useful_states(affordable: int, config: EngineConfig, snapshots: int = 0) -> int:
    """One for each slot, and at least as many for snapshots. A sequence can run on two."""
    wanted = max(config.slots + max(config.slots, snapshots), _LEAST_STATES_WANTED)
    return min(wanted, max(affordable, 2))


def size_host_cache(
    layout: CacheLayout, config: EngineConfig, parallel: Parallel
) -> tuple[int, int]:
    """Pages and recurrent states. A prefix is of no use without its state, so those get half."""
    if not (size := config.host_cache_bytes):
        return 0, 0
    if size * parallel.size > (available := parallel.least(psutil.virtual_memory().available)):
        each = f" for each of {parallel.size} ranks" * (parallel.size > 1)
        raise UserError(
            f"--host-cache-gib is {size / _GIB:g}{each}, but the machine has "
            f"{available / _GIB:.1f} GiB of memory available. Lower it."
        )
    page_bytes = parallel.most(layout.page_values * config.cache_dtype.itemsize)
    state_bytes = parallel.most(_state_bytes(layout, config))
    if size < (least := 2 * max(state_bytes, len(layout.windows) * page_bytes)):
        raise UserError(
            f"--host-cache-gib is {size / _GIB:g}, which holds no prefix of this model. It needs "
            f"more than {least / _GIB:.2g}."
        )
    states = size // 2 // state_bytes if state_bytes else 0
    return (size - states * state_bytes) // page_bytes, states


def _state_bytes(layout: CacheLayout, config: EngineConfig) -> int:
    return sum(one.entry_bytes(config.drafts, config.dtype.itemsize) for one in layout.recurrent)


@contextmanager
def explaining_out_of_memory(folder: Path, config: EngineConfig) -> Iterator[None]:
    """Around start-up."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        free, total = torch.cuda.mem_get_info(config.device)
        ours = free + torch.cuda.memory_reserved(config.device)
        files = () if config.random_weights else weight_files(folder, allow_pickles=True)
        saved = sum(file.stat().st_size for file in files)
        raise UserError(
            f"The model does not fit into the GPU, which had {ours / _GIB:.1f} of its "
            f"{total / _GIB:.1f} GiB free."
            + f" The weights' files take {saved / _GIB:.1f} GiB."
            * bool(saved)
            + f" Use {_smaller(folder, config)}, or stop what else uses the GPU. If the weights "
            "fit, lower --max-batch-prefill-tokens or --cuda-memory-fraction."
        ) from error


def _smaller(folder: Path, config: EngineConfig) -> str:
    """Names only what would help this checkpoint."""
    if not is_native(saved := read_json(folder / "config.json")):
        return "a smaller model, or a TensorRT-LLM backend"
    declared = read_quantization(folder, saved)
    encoding = "mxfp4" if declared.mxfp4_experts else declared.encoding
    is_text_only = config.language_model_only or config.aux_layers
    has_4_bits = encoding not in (None, "fp8", "int8")
    helps = {
        "--language-model-only": saved.get("model_type") in TOWERS and not is_text_only,
        "a lower --max-loras or --max-lora-rank": config.max_loras,
        "--quantize fp8": config.has_fp8 and not (config.quantize or encoding),
        "a 4-bit build of the model": not has_4_bits,
        "a smaller model": has_4_bits,
    }
    return ", ".join(filter(helps.get, helps)) + ", or more GPUs with --num-shard"


def spare_bytes(config: EngineConfig) -> int:
    """What the engine may still allocate on its GPU."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(config.device)
    allowed = int(total * config.memory_fraction) - torch.cuda.memory_reserved(config.device)
    return min(free, allowed) - _GPU_SLACK_BYTES


def _step_bytes(
    model: CausalModel,
    aux_layers: Sequence[int],
    config: EngineConfig,
    length: int,
    token_activations: int,
    graph_sets: int,
) -> int:
    full = early_stop_sizes(model, aux_layers, config) or ()
    graph_sizes, itemsize = (*config.graph_sizes, *full), config.dtype.itemsize
    inputs = model.spec.layer_embedding if isinstance(model, Decoder) else None
    logit_rows = min(config.max_batched_tokens, config.slots * (1 + config.drafts))
    return (
        # The graphs share one step's memory, and each keeps its result.
        (config.max_batched_tokens + max(graph_sizes, default=0)) * token_activations
        + graph_sets * sum(graph_sizes) * (1 + len(aux_layers)) * model.hidden_size * itemsize
        # One that stops early also keeps the later layers' inputs.
        + (sum(full) * inputs.layers * inputs.size * itemsize if inputs else 0)
        # Several ranks' logits are gathered, and then joined.
        + logit_rows * model.vocab_size * itemsize * (3 if config.ranks > 1 else 1)
        + UPCAST_ROWS * max(model.vocab_size, length) * 4 * _UPCAST_COPIES
    )


def _profile(
    model: CausalModel,
    layout: CacheLayout,
    aux_layers: Sequence[int],
    config: EngineConfig,
    parallel: Parallel,
    adapters: AdapterStore | None,
    images: ImageEncoder | None,
) -> int:
    """The bytes of activations for each token, measured on one prefill with a cache of its own."""
    tokens = min(_PROFILED_TOKENS, config.max_batched_tokens, model.max_positions)
    places = list(product(range(len(layout.windows)), [0], range(pages_for(tokens))))
    capacity = Capacity(1, tokens, len(places), tokens, images=images.support if images else None)
    state = DeviceState(layout, capacity, config)
    with parallel.alone():
        precompile(model, state, config.max_batched_tokens)
    prompt, nothing = np.arange(tokens, dtype=np.int32) % model.vocab_size, np.empty(0, np.int64)
    step = StepInput(
        admitted=[SlotSetup(0, tokens, prompt[:0], Sampling())],
        new_pages=np.array([(*place, page) for page, place in enumerate(places, 1)]),
        decode_slots=nothing,
        decode_lengths=nothing,
        speculating=0,
        drafts=0,
        chunks=[PrefillChunk(0, 0, prompt)],
    )
    state.apply(step)
    packer = BatchPacker(model.attention, config.processors, state.padding_slot)
    values, shape, _ = packer.pack(step, ())
    batch = state.batch(upload(values, config.device), shape)
    torch.cuda.reset_peak_memory_stats(config.device)
    if adapters:
        model.forward(replace(batch, adapters=adapters.for_batch(tokens, adapters.reaches[-1])))
    model.forward(batch, aux_layers)
    # What stays allocated, such as cuBLAS's workspace, is not needed again for each step.
    peak = torch.cuda.max_memory_allocated(config.device)
    return int(_ACTIVATION_MARGIN * (peak - torch.cuda.memory_allocated(config.device)) / tokens)
