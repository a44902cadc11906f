"""What the installed TensorRT-LLM cannot serve, found without importing it."""

from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tgi_trtllm._backends.llmapi.library import caches_unread_prompts, is_too_old
from tgi_trtllm._gpus import GpuInfo
from tgi_trtllm._images.families import family_of
from tgi_trtllm._model.context import context_length
from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.model import Model, setting
from tgi_trtllm._options import BackendOptions
from tgi_trtllm._trt_engines.release import installed_version
from tgi_trtllm._trt_engines.weight_format import LEAST_CAPABILITY, weight_format
from tgi_trtllm._trt_engines.windows import checkpoint_windows

_REGISTERS = "register_auto_model("
M_ROPE_MODELS = ("qwen3_vl", "qwen3_vl_moe")
GEMMA_3 = "gemma3"
"""With those, the `model_type`s whose images are served."""


def find_obstacle(
    options: BackendOptions, gpu: GpuInfo, read_model: Callable[[], Model]
) -> str | None:
    if is_too_old(version := installed_version() or ""):
        return f"TensorRT-LLM {version} is too old"
    if options.dtype == "float32":
        return "TensorRT-LLM cannot run --dtype float32"
    if obstacle := gpu_obstacle(gpu) or model_obstacle(model := read_model(), gpu):
        return obstacle
    if obstacle := adapter_obstacle(model, options):
        return obstacle
    if options.draft_model and (obstacle := draft_obstacle(options.draft_model)):
        return f"the draft model {obstacle}"
    no_reuse = prefix_cache_obstacle(model, version)
    if options.host_cache_gib and no_reuse and not options.llmapi_options:
        return f"--host-cache-gib has no prefix cache to extend, as {no_reuse}"
    wants_images = family_of(model) and not (options.language_model_only or options.llmapi_options)
    if wants_images and model.config["model_type"] not in M_ROPE_MODELS:
        return "TensorRT-LLM does not serve this model's images with a prefix cache"
    window = ignored_window(model)
    if window and window < (options.max_total_tokens or context_length(model.config) or 0):
        return f"TensorRT-LLM ignores the model's sliding window of {window} tokens"
    return None


def gpu_obstacle(gpu: GpuInfo) -> str | None:
    return f"TensorRT-LLM has no kernels for {gpu}" if gpu.capability < LEAST_CAPABILITY else None


def model_obstacle(model: Model, gpu: GpuInfo) -> str | None:
    """Why the library would most likely fail to load the model."""
    if _model_source(model) == "":
        return f"the installed TensorRT-LLM has no {_architecture(model)}"
    if (weights := weight_format(model)) is None:
        return None
    if not weights.llmapi_reads:
        return f"TensorRT-LLM cannot read weights quantized with {weights.name}"
    return weights.gpu_fault(gpu)


def adapter_obstacle(model: Model, options: BackendOptions) -> str | None:
    """Some models, such as Mistral, pass an adapter to their attention and not to their MLP."""
    if not options.enable_lora:
        return None
    if options.speculate:
        return "adapters and --speculate are not combined on TensorRT-LLM"
    able = ["LlamaForCausalLM"]
    if not (installed_version() or "").startswith("1.2"):
        able += ["Qwen2ForCausalLM", "Qwen3ForCausalLM"]
    if _architecture(model) in able:
        return None
    return f"this TensorRT-LLM is known to apply whole adapters only to {', '.join(able)}"


def draft_obstacle(folder: Path) -> str | None:
    """What is said of an EAGLE-3 checkpoint that the library cannot load."""
    config = read_json(folder / "config.json")
    if "speculators_model_type" in config:
        return "is in the speculators format, and TensorRT-LLM loads only the plain one"
    if "draft_vocab_size" not in config:
        return (
            "has no draft_vocab_size in its config.json, by which TensorRT-LLM knows an EAGLE-3 "
            "draft (it may equal vocab_size)"
        )
    return None


def image_obstacle(model: Model, arguments: Mapping[str, Any]) -> str | None:
    """Takes a model that has images, and the arguments of `LLM`."""
    kind = model.config["model_type"]
    if kind != GEMMA_3:
        return None if kind in M_ROPE_MODELS else "llmapi has images only for Qwen3-VL and Gemma 3"
    # It would fail the whole batch on a step that holds only some of a prompt's images.
    if arguments["enable_chunked_prefill"] or arguments["kv_cache_config"]["enable_block_reuse"]:
        return "Gemma 3's images need enable_chunked_prefill and enable_block_reuse off"
    return None


def prefix_cache_obstacle(model: Model, version: str, *, chunked: bool = True) -> str | None:
    """Why prefix caching is off, unless an options file turns it on."""
    linear = "linear_attention" in (setting(model, "layer_types") or ())
    if linear or setting(model, "hybrid_override_pattern", "linear_num_key_heads"):
        return "TensorRT-LLM refuses it for recurrent layers"
    if model.config.get("model_type") == GEMMA_3:
        return "TensorRT-LLM runs Gemma 3 on FlashInfer"
    if chunked and caches_unread_prompts(version):
        return (
            f"on TensorRT-LLM {version}, unlike newer releases, a request that is cancelled while "
            "its prompt is read would spoil later answers"
        )
    return None


def ignored_window(model: Model) -> int | None:
    """The model's sliding window, if the library's implementation of it attends to everything."""
    # A multimodal model's file only wraps its language model's.
    source = None if model.config.get("text_config") else _model_source(model)
    if not source or "sliding_window" in source:
        return None
    return min(filter(None, checkpoint_windows(model.config)), default=None)


def _architecture(model: Model) -> str | None:
    names = model.config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else None


def _model_source(model: Model) -> str | None:
    """The text of the modules that register the architecture. None if there is no telling."""
    package, name = find_spec("tensorrt_llm"), _architecture(model)
    if package is None or package.origin is None or name is None:
        return None
    return _registering(Path(package.origin).parent, name)


@cache
def _registering(package: Path, name: str) -> str | None:
    """Start-up asks three times, and this reads every model's file."""
    paths = package.glob("_torch/models/**/*.py")
    sources = ["".join(path.read_text("utf-8").replace("'", '"').split()) for path in paths]
    if not any(_REGISTERS in source for source in sources):
        return None
    return "".join(source for source in sources if f'{_REGISTERS}"{name}"' in source)
