"""Picks the kernels, the model and the drafter that the settings call for, and loads them."""

import os
import shutil
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor

from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.kernels.reference import Kernels
from tgi_trtllm._embedded.models.base import CausalModel
from tgi_trtllm._embedded.models.config import is_native, read_config
from tgi_trtllm._embedded.models.decoder import Decoder
from tgi_trtllm._embedded.weights.checkpoint import Checkpoint
from tgi_trtllm._embedded.weights.detect import read_fp8_block
from tgi_trtllm._embedded.weights.loader import Weights
from tgi_trtllm._embedded.worker.drafters.base import Drafter
from tgi_trtllm._embedded.worker.drafters.eagle import EagleDrafter
from tgi_trtllm._embedded.worker.drafters.eagle_config import read_eagle_config
from tgi_trtllm._embedded.worker.drafters.ngram import NgramDrafter
from tgi_trtllm._errors import UserError
from tgi_trtllm._model.files import read_json


def load_kernels(settings: EngineConfig) -> Kernels:
    if settings.device.type != "cuda":
        return Kernels()
    if find_spec("triton") is None:
        raise UserError(
            "The GPU kernels need Triton. Run `pip install triton`, or use --device cpu."
        )
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        raise UserError(
            "Triton needs a C compiler and Python's headers to launch GPU kernels. Install them "
            "(`apt-get install gcc python3-dev`), or use --device cpu."
        )
    from tgi_trtllm._embedded.kernels.cuda import CudaKernels
    from tgi_trtllm._embedded.kernels.launch import Gpu

    return CudaKernels(Gpu.of(settings.device))


def load_model(
    folder: Path, config: dict[str, Any], kernels: Kernels, settings: EngineConfig
) -> CausalModel:
    if not is_native(config):
        from tgi_trtllm._embedded.models.transformers.load import load_transformers_model

        return load_transformers_model(folder, config, kernels, settings)
    weights = _weights(folder, config, settings)
    return Decoder(read_config(config), weights, kernels)


def load_drafter(model: CausalModel, kernels: Kernels, settings: EngineConfig) -> Drafter | None:
    if (folder := settings.options.draft_model) is not None:
        config = read_eagle_config(folder, len(model.attention))
        weights = _weights(folder, read_json(folder / "config.json"), settings)
        return EagleDrafter(config, weights, model, kernels, settings.slots)
    return NgramDrafter(kernels) if settings.drafts else None


def _weights(folder: Path, config: dict[str, Any], settings: EngineConfig) -> Weights:
    options, fp8_block = settings.options, read_fp8_block(folder, config)
    tensors: Mapping[str, Tensor] | None = None
    if not options.random_weights:
        tensors = Checkpoint(folder, allow_pickle=options.trust_remote_code)
    quantize = options.quantize is not None
    return Weights(
        tensors,
        settings.device,
        settings.dtype,
        quantize,
        keep_fp8=quantize or settings.has_fp8,
        fp8_cache=options.kv_cache_dtype is not None,
        fp8_block=fp8_block,
    )
