"""What TensorRT-LLM's builder and its `LLM` API make of a quantized checkpoint.

Neither can be left to say: the builder drops the scales of block FP8 without an error, and both
take INT8 compressed-tensors for FP8.
"""

from dataclasses import dataclass
from typing import Any

from tgi_trtllm._errors import UserError
from tgi_trtllm._gpus import GpuInfo
from tgi_trtllm._model.files import read_json
from tgi_trtllm._model.model import Model, setting

BLOCK_FP8 = "FP8_BLOCK_SCALES"
"""Its name in `QuantAlgo`."""
LEAST_CAPABILITY = (8, 0)
"""TensorRT-LLM has no kernels for older GPUs."""

_FP8, _MXFP4, _NVFP4 = (8, 9), (9, 0), (10, 0)
_BUILT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A8_AWQ")
_BUILT_PREFIXES = ("W8A16", "W4A16_AWQ", "W4A16_GPTQ", "W8A8_SQ")
_READS_CHANNEL_SCALES = ("llama", "mistral", "qwen3")


@dataclass(frozen=True)
class WeightFormat:
    name: str
    builder_reads: bool = False
    llmapi_reads: bool = False
    least_capability: tuple[int, int] = LEAST_CAPABILITY
    misread: bool = False
    """Whether the `LLM` API takes it for another format, where it would otherwise raise."""

    def gpu_fault(self, gpu: GpuInfo) -> str | None:
        if gpu.capability >= self.least_capability:
            return None
        least = ".".join(map(str, self.least_capability))
        return f"TensorRT-LLM needs compute capability {least} for {self.name}, and this is {gpu}"


def weight_format(model: Model) -> WeightFormat | None:
    """None if the weights are not quantized."""
    path = model.folder / "hf_quant_config.json"
    try:
        if path.exists():
            return _model_optimizer(read_json(path)["quantization"].get("quant_algo"))
        saved = model.config.get("quantization_config")
        return _transformers(model, saved) if saved else None
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"The quantization settings of {model.id} are malformed ({error!r}). Restore the "
            "files that came with the weights."
        ) from None


def _model_optimizer(algorithm: str | None) -> WeightFormat:
    if algorithm is None:
        return WeightFormat("Model Optimizer, in its KV cache alone")
    if algorithm in ("fp8_pb_wo", BLOCK_FP8):
        return WeightFormat("block FP8", llmapi_reads=True, least_capability=_FP8)
    needs = {"NVFP4": _NVFP4, "MXFP4": _MXFP4, "FP8": _FP8, "W4A8_AWQ": _FP8}
    return WeightFormat(
        f"Model Optimizer's {algorithm}",
        builder_reads=algorithm in _BUILT_ALGORITHMS or algorithm.startswith(_BUILT_PREFIXES),
        llmapi_reads=algorithm.isupper() and not algorithm.startswith("W8A8_SQ"),
        least_capability=next((needs[n] for n in needs if n in algorithm), LEAST_CAPABILITY),
    )


def _transformers(model: Model, saved: dict[str, Any]) -> WeightFormat:
    method = saved.get("quant_method")
    if method == "fp8" and (block := saved.get("weight_block_size")):
        return WeightFormat("block FP8", llmapi_reads=block == [128, 128], least_capability=_FP8)
    if method == "mxfp4":
        return WeightFormat("MXFP4", llmapi_reads=True, least_capability=_MXFP4)
    if method == "compressed-tensors":
        return _compressed_tensors(model, saved.get("config_groups") or {})
    return WeightFormat("per-tensor FP8" if method == "fp8" else str(method))


def _compressed_tensors(model: Model, groups: dict[str, Any]) -> WeightFormat:
    """The library applies the first group's scheme to every layer."""
    first = groups.get("group_0")
    if not isinstance(first, dict) or not first.get("weights"):
        return WeightFormat("compressed-tensors")
    weights, inputs = first["weights"], first.get("input_activations") or {}
    kind = f"{'FP' if weights.get('type') == 'float' else 'INT'}{weights['num_bits']}"
    name = f"{kind} compressed-tensors"
    strategies = weights.get("strategy"), inputs.get("strategy")
    by_channel = strategies == ("channel", "token")
    by_block = strategies == ("block", "group") and inputs.get("group_size") == 128
    if weights["num_bits"] != 8 or not (by_channel or by_block):
        return WeightFormat(name)
    if kind != "FP8" or any(group["weights"] != weights for group in groups.values()):
        return WeightFormat(name, misread=True)
    # The builder's other families drop the scales, and it fails on a bias beside them.
    plain = not (setting(model, "attention_bias") or setting(model, "mlp_bias"))
    built = by_channel and plain and model.config.get("model_type") in _READS_CHANNEL_SCALES
    return WeightFormat(f"block {name}" if by_block else name, built, True, _FP8)
