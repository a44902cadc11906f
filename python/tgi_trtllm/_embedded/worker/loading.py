"""Loads the model and the drafter that a config calls for, and makes a worker of them."""

import logging
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from math import inf
from pathlib import Path
from typing import Any

import torch

from tgi_trtllm._embedded.cache.specs import CacheLayout
from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.kernels.operands import FP8
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.models.config_reader import NotNative
from tgi_trtllm._embedded.models.decoder import Decoder, DecoderSpec
from tgi_trtllm._embedded.models.registry import is_native, native_spec
from tgi_trtllm._embedded.models.unread import refuse_unread
from tgi_trtllm._embedded.models.vision.load import load_tower
from tgi_trtllm._embedded.parallel import ONE_RANK, Parallel
from tgi_trtllm._embedded.step import Capacity
from tgi_trtllm._embedded.weights.checkpoint import RANDOM_EMBEDDING_GAIN, Checkpoint
from tgi_trtllm._embedded.weights.detect import QUANTIZERS, read_quantization
from tgi_trtllm._embedded.weights.loader import WeightLoader
from tgi_trtllm._embedded.weights.lora import LoraBank
from tgi_trtllm._embedded.weights.tensors import Tensors
from tgi_trtllm._embedded.worker.adapters import AdapterStore
from tgi_trtllm._embedded.worker.batch import ATTENTION_SIZES
from tgi_trtllm._embedded.worker.drafters.base import MAX_SPECULATIVE_TOKENS, Drafter
from tgi_trtllm._embedded.worker.drafters.eagle import EagleDrafter
from tgi_trtllm._embedded.worker.drafters.eagle_config import read_eagle_config
from tgi_trtllm._embedded.worker.drafters.mtp import MtpDrafter, has_mtp_head
from tgi_trtllm._embedded.worker.drafters.ngram import NgramDrafter
from tgi_trtllm._embedded.worker.images import ImageEncoder
from tgi_trtllm._embedded.worker.memory import size_cache, size_host_cache
from tgi_trtllm._embedded.worker.worker import Worker
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.context import context_length
from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.processor import image_settings

_log = logging.getLogger(__name__)

_ATTENTION_FLOP_PER_PROCESSOR = 2.5e11
"""What one step may spend on prompts' attention: about 55 ms on an H100. A new request waits for up
to three steps."""


@torch.inference_mode()
def load_worker(folder: Path, config: EngineConfig, parallel: Parallel = ONE_RANK) -> Worker:
    """With several ranks, all call this, and then get the same steps."""
    if config.device.type == "cuda":
        _require_triton()
        torch.cuda.set_device(config.device)
    saved = read_json(folder / "config.json")
    bank = None
    if config.max_loras:
        bank = LoraBank(
            config.max_loras, config.max_lora_rank, config.device, config.dtype, config.lora_targets
        )
    model = _load_model(folder, saved, config, parallel, bank)
    if config.device.type == "cuda":
        torch.cuda.empty_cache()
        held = torch.cuda.memory_reserved(config.device)
        _log.info("The weights take %.2f GiB of the GPU", held / 2**30)
    adapters = None
    if bank:
        _log.info("Room for %d adapters takes %.2f GiB", bank.slots, bank.bytes / 2**30)
        bank.allocate()
        adapters = AdapterStore(bank, config.slots, config.max_batched_tokens)
    if model.max_positions < (context := context_length(saved) or 0):
        _log.warning(
            "Serving %d of the model's %d positions: beyond them, this engine cannot compute what "
            "the model does",
            model.max_positions,
            context,
        )
    drafter = _load_drafter(model, saved, config, parallel)
    images = _load_images(model, folder, saved, config, parallel)
    specs = [layer.cache_spec for layer in model.attention]
    # A draft's cache is updated some steps late, when a window's pages may be another's.
    draft_layers = drafter.attention if drafter else ()
    specs += [replace(layer.cache_spec, window=None) for layer in draft_layers]
    layout = CacheLayout.of(specs, model.recurrent, parallel.most)
    aux_layers = drafter.aux_layers if drafter else config.aux_layers
    pages, max_length, states = size_cache(
        folder, model, layout, aux_layers, config, parallel, adapters, images
    )
    host_pages, host_states = size_host_cache(layout, config, parallel)
    # Only some ranks' shares may have a shape that is rounded.
    model.unrounded_tokens = min(parallel.union({model.unrounded_tokens or 0}), default=None)
    # Rounding activations changes answers, and drafts must not. So they go only into steps that
    # do not round: small ones without prefill.
    speculative_tokens = model.unrounded_tokens or MAX_SPECULATIVE_TOKENS
    kernel_sizes = {
        *ATTENTION_SIZES,
        *model.kernel_sizes,
        *(drafter.kernel_sizes if drafter else ()),
    }
    capacity = Capacity(
        slots=min(config.slots, states - 1) if states else config.slots,
        max_batched_tokens=config.max_batched_tokens,
        pages=pages,
        max_length=max_length,
        windows=layout.windows,
        key_lookahead=drafter.key_lookahead if drafter else 0,
        drafts=config.drafts,
        max_speculative_tokens=min(speculative_tokens, config.max_batched_tokens),
        speculates_beside_prefill=model.unrounded_tokens is None,
        vocab_size=model.vocab_size,
        kernel_sizes=tuple(sorted(parallel.union(kernel_sizes))),
        states=states,
        host_pages=host_pages,
        host_states=host_states,
        adapters=config.max_loras,
        max_attention_pairs=_attention_pairs(model, config),
        model_implementation="native" if isinstance(model, Decoder) else "transformers",
        images=images.support if images else None,
    )
    return Worker(model, drafter, layout, capacity, config, adapters, images, parallel)


def check_split(folder: Path, config: EngineConfig) -> None:
    """Refuses a number of ranks that cannot share the model, before any of them starts."""
    saved = read_json(folder / "config.json")
    try:
        spec = _native_spec(saved, config)
    except NotNative as error:
        raise UserError(
            f"--num-shard is {config.ranks}, but ranks cannot share this model: it runs through "
            f"transformers, as {error}. Use 1, or a TensorRT-LLM backend."
        ) from error
    blocks = list(spec.blocks)
    if config.draft_model is not None:
        blocks += read_eagle_config(config.draft_model, len(blocks)).decoder.blocks
    if config.ranks > (limit := min(block.rank_limit for block in blocks)).ranks:
        counts = {1: "1", 2: "1 or 2"}.get(limit.ranks, f"any number from 1 to {limit.ranks}")
        raise UserError(
            f"--num-shard is {config.ranks}, but one of the model's layers has only {limit.reason} "
            f"for the ranks to share. Use {counts}."
        )


def _native_spec(saved: dict[str, Any], config: EngineConfig) -> DecoderSpec:
    if _runs_own_code(saved, config):
        raise NotNative("it has code of its own")
    return native_spec(saved)


def _runs_own_code(saved: dict[str, Any], config: EngineConfig) -> bool:
    return config.trust_remote_code and "AutoModelForCausalLM" in (saved.get("auto_map") or {})


def _attention_pairs(model: CausalModel, config: EngineConfig) -> float:
    """A window bounds a token's cost by itself, so only full attention counts."""
    flop = sum(4 * layer.heads * layer.head_dim for layer in model.attention if not layer.window)
    return config.processors * _ATTENTION_FLOP_PER_PROCESSOR / flop if flop else inf


def _require_triton() -> None:
    if find_spec("triton") is None:
        raise UserError(
            "The GPU kernels need Triton. Run `pip install triton`, or use --device cpu."
        )
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        raise UserError(
            "Triton needs a C compiler and Python's headers to launch GPU kernels. Install them "
            "(`apt-get install gcc python3-dev`), or use --device cpu."
        )


def _load_model(
    folder: Path,
    saved: dict[str, Any],
    config: EngineConfig,
    parallel: Parallel,
    lora: LoraBank | None = None,
) -> CausalModel:
    try:
        spec = _native_spec(saved, config)
    except NotNative as error:
        reason = str(error)
    else:
        if config.random_weights and any(block.has_experts for block in spec.blocks):
            spec = replace(spec, embedding_scale=spec.embedding_scale * RANDOM_EMBEDDING_GAIN)
        weights = replace(_weights(folder, saved, config, parallel), lora=lora)
        decoder = Decoder(spec, weights)
        if parallel.rank == 0:  # Only it reads every bias.
            refuse_unread(spec, weights.tensors)
        return decoder
    from tgi_trtllm._embedded.models.transformers.load import load_transformers_model

    if lora:
        raise UserError(
            f"This model cannot take adapters: it runs through transformers, as {reason}. Merge "
            "the adapter into it with PEFT's merge_and_unload, and serve the result."
        )
    _log.info("%s runs through transformers, as %s", saved.get("model_type"), reason)
    own_code = _runs_own_code(saved, config)
    try:
        model = load_transformers_model(folder, saved, config, own_code=own_code)
    except UserError as error:
        if own_code and is_native(saved):
            hint = "Or leave out --trust-remote-code: its family runs on the native layers."
            raise UserError(f"{error} {hint}") from error
        raise
    if replaced := ", ".join(f"{kind} ({count})" for kind, count in model.fused.items()):
        _log.info("Our kernels run its attention, %s", replaced)
    return model


def _load_images(
    model: CausalModel,
    folder: Path,
    saved: dict[str, Any],
    config: EngineConfig,
    parallel: Parallel,
) -> ImageEncoder | None:
    """Captured prompts are text."""
    if config.language_model_only or config.aux_layers or not isinstance(model, Decoder):
        return None
    tower = load_tower(saved, model, config.gpu)
    if not parallel.least(int(tower is not None)) or tower is None:
        return None
    with suppress(UserError):  # The processor's own process reports such a file.
        tower.follow_processor(image_settings(folder))
    tower.follow_processor(config.processor_kwargs)
    return ImageEncoder(tower, model.attention[0], config, parallel)


def _load_drafter(
    model: CausalModel, saved: dict[str, Any], config: EngineConfig, parallel: Parallel
) -> Drafter | None:
    if (folder := config.draft_model) is not None:
        eagle = read_eagle_config(folder, model.depth)
        weights = _weights(folder, read_json(folder / "config.json"), config, parallel)
        return EagleDrafter(eagle, weights, model, config.slots)
    if not config.drafts:
        return None
    if isinstance(model, Decoder) and model.spec.mtp and has_mtp_head(model, saved):
        _log.info("Drafts come from the model's own MTP head")
        return MtpDrafter(model, model.spec.mtp, config.slots)
    return NgramDrafter()


def _weights(
    folder: Path, saved: dict[str, Any], config: EngineConfig, parallel: Parallel
) -> WeightLoader:
    declared = read_quantization(folder, saved)
    quantizer = QUANTIZERS[config.quantize] if config.quantize else None
    # Asked to, the CPU emulates FP8. Otherwise it widens weights once, not in every step.
    keeps = bool(quantizer) or config.has_fp8 or config.device.type != "cpu"
    has_fp8 = quantizer.rounds_activations if quantizer else config.has_fp8
    has_block_fp8 = config.gpu is None or config.gpu.has_wgmma
    formats = declared.formats(
        keeps=keeps, has_fp8=has_fp8, has_block_fp8=has_block_fp8, random=config.random_weights
    )
    checkpoint = None
    if not config.random_weights:
        checkpoint = Checkpoint(folder, allow_pickle=config.trust_remote_code)
    return WeightLoader(
        Tensors(checkpoint, config.device, config.dtype),
        formats,
        quantizer,
        parallel,
        scales_cache=config.cache_dtype == FP8,
        mxfp4_experts=declared.mxfp4_experts,
    )
