"""Has each format's own tool quantize a checkpoint, and unpack it again for transformers.

    python -m tests.embedded.quantizers FOLDER ...

Each folder has a dense checkpoint, and is named after the format. It gets a `quantized` folder, and
an `unpacked` one with the same weights in float32. This is a process of its own, because the tools
patch PyTorch and transformers as they are imported.
"""

import json
import re
import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

GROUP = 32
_PROJECTION = re.compile(r"(_proj\w*|\.w[123]|lm_head)\.weight$")


def linear_of(weight):
    linear = torch.nn.Linear(weight.shape[1], len(weight), bias=False).requires_grad_(False)
    linear.weight.copy_(weight)
    return linear


def group_parameters(weight, symmetric):
    groups = weight.unflatten(1, (-1, GROUP))
    if symmetric:
        return (groups.abs().amax(-1) / 7).half().float(), 8
    scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half().float()
    return scales, (-groups.amin(-1) / scales).round()


def awq(weight):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    scales, zeros = (x.T.contiguous() for x in group_parameters(weight, symmetric=False))
    packed = WQLinear_GEMM.from_linear(linear_of(weight), 4, GROUP, False, scales, zeros, "cpu")
    unpacked = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
    return packed.state_dict(), unpacked.T


def gptq(weight, *, symmetric=False, version=1):
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    module = qlinear_torch_zp if version == 1 else qlinear_torch
    packed = module.QuantLinear(4, GROUP, weight.shape[1], len(weight), False, g_idx=symmetric)
    packed.device = "cpu"
    packed.pack(linear_of(weight), *group_parameters(weight, symmetric), device="cpu")
    tensors = packed.state_dict()
    if symmetric:  # With it, the tool can only run square weights.
        del packed.g_idx
    return tensors, packed.float()(torch.eye(weight.shape[1])).T


def compressed_scheme(preset):
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if "A16" in preset:
        scheme.weights.group_size = GROUP
    return scheme


def compressed(weight, preset):
    from compressed_tensors.compressors.base import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    linear, scheme = linear_of(weight), compressed_scheme(preset)
    initialize_module_for_quantization(linear, scheme)
    overall = None
    if hasattr(linear, "weight_global_scale"):
        overall = linear.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    groups = weight.unflatten(1, (linear.weight_scale.shape[1], -1))
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, overall)
    linear.weight_scale.copy_(scales)
    linear.weight_zero_point.copy_(zeros)
    compress_module(linear)
    tensors = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
    decompress_module(linear)
    return tensors, linear.weight


def modelopt_nvfp4(weight):
    # Model Optimizer still imports TorchScript, which PyTorch has dropped.
    torch.jit.script = lambda function: function
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, overall = NVFP4QTensor.quantize(weight, 16)
    tensors = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": overall}
    unpacked = packed.dequantize(
        torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16}
    )
    return tensors | {"input_scale": torch.tensor(1.0)}, unpacked


def recipe(name):
    """What config.json declares, and the tools that take turns at the layers."""
    qweight = {"bits": 4, "group_size": GROUP}
    match name.split("+"):
        case ["awq"]:
            return qweight | {"quant_method": "awq", "version": "GEMM"}, [awq]
        case ["gptq"]:
            return qweight | {"quant_method": "gptq"}, [gptq, partial(gptq, symmetric=True)]
        case ["gptq_v2"]:
            declared = qweight | {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
            return declared, [partial(gptq, version=2)]
        case ["modelopt"]:
            return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, [modelopt_nvfp4]
        case presets:
            groups = {one: compressed_scheme(one).model_dump(mode="json") for one in presets}
            declared = {"quant_method": "compressed-tensors", "config_groups": groups}
            return declared, [partial(compressed, preset=one) for one in presets]


@torch.no_grad()
def quantize(folder):
    """Every projection whose inputs fill their groups, and the head, if there is one."""
    declared, tools = recipe(folder.name)
    dense, quantized = load_file(folder / "model.safetensors"), {}
    for name, weight in dense.items():
        module = name.removesuffix(".weight")
        if _PROJECTION.search(name) and weight.dim() == 2 and weight.shape[1] % GROUP == 0:
            layer = int(module.split(".")[2]) if "layers" in module else 0
            tensors, dense[name] = tools[layer % len(tools)](weight.float())
            quantized |= {f"{module}.{suffix}": tensor for suffix, tensor in tensors.items()}
        else:
            quantized[name] = weight
    config = json.loads((folder / "config.json").read_text())
    outputs = {"unpacked": (dense, {}), "quantized": (quantized, {"quantization_config": declared})}
    for kind, (tensors, settings) in outputs.items():
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(config | settings))
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        save_file(tensors, folder / kind / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        quantize(Path(argument))
