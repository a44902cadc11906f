"""Has transformers load a checkpoint, and turns what goes wrong into the user's terms."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from tgi_trtllm._embedded.config import EngineConfig
from tgi_trtllm._embedded.models.transformers import Unservable
from tgi_trtllm._embedded.models.transformers.config import longest_sequence, read_config
from tgi_trtllm._embedded.models.transformers.model import TransformersModel
from tgi_trtllm._embedded.weights.checkpoint import RANDOM_EMBEDDING_GAIN, Checkpoint
from tgi_trtllm._embedded.weights.tensors import MissingTensor
from tgi_trtllm._errors import UserError

_LARGEST_GPU_HEAD = 256
_NOT_QUANTIZED = "it runs through transformers, and only native models are quantized"


def load_transformers_model(
    folder: Path, saved: dict[str, Any], settings: EngineConfig, *, own_code: bool
) -> TransformersModel:
    kind = saved.get("model_type")
    if settings.quantize or saved.get("quantization_config"):
        raise Unservable(
            kind,
            _NOT_QUANTIZED,
            "Leave out --quantize." if settings.quantize else "Serve the unquantized checkpoint.",
        )
    try:
        config = read_config(folder, saved, trusted=settings.trust_remote_code, own_code=own_code)
        modules = _load_modules(folder, config, own_code, settings)
        # State-space layers have a convolution along the sequence, whatever they are called.
        if getattr(modules, "_is_stateful", False) or any(
            isinstance(module, torch.nn.Conv1d) for module in modules.get_decoder().modules()
        ):
            raise Unservable(kind, "it has recurrent or convolutional layers")
        model = TransformersModel(modules, longest_sequence(config))
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The model's code is not ours, and may raise anything.
        raise Unservable(
            kind,
            f"transformers failed on it ({type(error).__name__}: {error})",
            "Check that config.json belongs to the weights, and that transformers can run them.",
        ) from error
    head_dim = max(layer.head_dim for layer in model.attention)
    if settings.device.type == "cuda" and head_dim > _LARGEST_GPU_HEAD:
        reason = f"its heads have size {head_dim}, and the GPU kernels take {_LARGEST_GPU_HEAD}"
        raise Unservable(kind, reason)
    return model


def _load_modules(folder: Path, config: Any, own_code: bool, settings: EngineConfig) -> Any:
    device = settings.device
    common = {
        "dtype": settings.dtype,
        "attn_implementation": "eager",
        "trust_remote_code": own_code,
    }
    if settings.random_weights:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, **common).eval()
        if any("experts" in name for name, _ in model.named_parameters()):
            embedding = model.get_input_embeddings()
            embedding.register_forward_hook(lambda _, __, states: states * RANDOM_EMBEDDING_GAIN)
        return model
    # This refuses missing, damaged and pickled files as it does for every other model.
    names = Checkpoint(folder, allow_pickle=settings.trust_remote_code)
    # Older ModelOpt releases leave config.json as it was, and transformers would drop the scales.
    if any(name.endswith((".weight_scale", ".weight_scale_inv")) for name in names):
        raise Unservable(config.model_type, _NOT_QUANTIZED, "Serve the unquantized checkpoint.")
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        generation_config=GenerationConfig(),
        use_safetensors=None if settings.trust_remote_code else True,
        output_loading_info=True,
        **common,
    )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise MissingTensor(missing[0])
    if device.type == "cpu":  # The tensors may be views of mapped files, and change when they do.
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()
    return model.to(device).eval()
